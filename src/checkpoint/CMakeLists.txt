find_package(CURL REQUIRED)
find_package(indicators CONFIG REQUIRED)
isobit_layer(checkpoint PUBLIC isobit_formats PRIVATE CURL::libcurl indicators::indicators)
