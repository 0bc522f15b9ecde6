isobit_layer(reference PUBLIC isobit_ops)
