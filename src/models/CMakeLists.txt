isobit_layer(models PUBLIC isobit_ops isobit_checkpoint)
