isobit_layer(checkpoint PUBLIC isobit_formats)
