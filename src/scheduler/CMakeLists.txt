isobit_layer(scheduler PUBLIC isobit_base)
