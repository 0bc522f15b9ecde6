find_package(fmt CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
isobit_layer(base PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
