# What the build needs. `make` installs it into .env/build; any conda tool can read it too.
channels: [conda-forge]
dependencies:
  - ccache=4.13.6
  - cli11=2.7.2
  - cmake=4.3.3
  - cutlass=4.3.5
  - fmt=12.1.0
  - gtest=1.17.0
  - indicators=2.3
  - libboost-headers=1.91.0
  - libcurl=8.22.0
  - libhwy=1.4.0
  - libutf8proc=2.11.3
  - ninja=1.13.2
  - nlohmann_json=3.12.0
  - pcre2=10.47
  - prometheus-cpp=1.3.0
