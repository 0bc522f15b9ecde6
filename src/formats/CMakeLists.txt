isobit_layer(formats PUBLIC isobit_base)
