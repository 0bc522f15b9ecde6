isobit_layer(ops PUBLIC isobit_formats)
