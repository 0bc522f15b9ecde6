# The peers that the tests compare with, and the linters. `make test` installs it into .env/test.
channels: [conda-forge]
dependencies:
  - anthropic=1.4.0
  - clang-22=22.1.0  # the built-in headers that clang-tidy needs
  - clang-tools=22.1.0
  - httpx=0.28.1
  - jinja2=3.1.6
  - jsonschema=4.26.0
  - mypy=1.20.0
  - openai=2.29.0
  - prometheus_client=0.26.0
  - pytest=9.0.3
  - python=3.12
  - pytorch-cpu=2.10.0
  - ruff=0.15.9
  - selenium=4.51.0  # drives the system's chromium and chromedriver
  - transformers=5.17.0
  - pip:
      - gguf==0.17.1  # conda-forge's package has a broken entry point
