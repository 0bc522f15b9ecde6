# Needs a C++20 compiler, make and Python 3.10 or later; the rest is installed into .env. If nvcc is found, the CUDA
# back end is built too.
#
#   make          builds build/bin/isobit
#   make run      serves MODEL, with the flags in ARGS
#   make test     runs the C++ tests (test-cpp) and the Python tests (test-python)
#   make lint     checks formatting, names, types and the layering
#   make format   formats the C++ and Python code
#   make compare-cpu PEER=path/to/llama-bench   times isobit and a peer on this CPU

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
ISOBIT_WERROR ?= OFF
ifndef JOBS
JOBS := $(shell $(PYTHON) tools/count_jobs.py)
endif

build_tools := .env/build/bin
test_tools := .env/test/bin
cpp_files = $(shell find src tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: all configure run test test-cpp test-python compare-cpu lint lint-layers lint-python lint-format lint-tidy format clean
.NOTPARALLEL:

all: configure
	$(build_tools)/ninja -C build -j$(JOBS) bin/isobit

configure: export CMAKE_CXX_COMPILER_LAUNCHER ?= $(CURDIR)/$(build_tools)/ccache
configure: export CMAKE_CUDA_COMPILER_LAUNCHER ?= $(CURDIR)/$(build_tools)/ccache
configure: .env/xgrammar.done
	@$(build_tools)/cmake -S . -B build -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_PREFIX_PATH="$(CURDIR)/.env/build" -DCMAKE_MAKE_PROGRAM="$(CURDIR)/$(build_tools)/ninja" \
	  -DISOBIT_WERROR=$(ISOBIT_WERROR) $(CMAKE_ARGS)

run: all
	build/bin/isobit serve "$(MODEL)" $(ARGS)

test: test-cpp test-python

test-cpp: configure
	$(build_tools)/ninja -C build -j$(JOBS)
	$(build_tools)/ctest --test-dir build -j$(JOBS) --output-on-failure --no-tests=error $(CTEST_ARGS)

test-python: all .env/test.done .env/llama_cpp.done
	PATH="$$PATH:$(CURDIR)/.env/llama_cpp/bin" $(test_tools)/python -m pytest $(PYTEST_ARGS)

compare-cpu: all .env/test.done
	$(build_tools)/ninja -C build bin/cpu_limits
	$(test_tools)/python tools/compare_cpu.py "$(PEER)" $(ARGS)

lint: lint-layers lint-python lint-format lint-tidy

lint-layers: .env/test.done
	$(test_tools)/python tools/check_layers.py src

lint-python: .env/test.done
	$(test_tools)/ruff format --check
	$(test_tools)/ruff check
	$(test_tools)/mypy --python-executable .env/installer/bin/python

lint-format: .env/test.done
	@$(test_tools)/clang-format --dry-run --Werror $(cpp_files)

# Clang finds deprecated calls inside GCC 12's own std::stable_sort. GCC still checks ours.
lint-tidy: configure .env/test.done
	$(test_tools)/python tools/translate_commands.py build/compile_commands.json build/tidy/compile_commands.json
	$(test_tools)/python $(test_tools)/run-clang-tidy -clang-tidy-binary $(test_tools)/clang-tidy -p build/tidy \
	  -j$(JOBS) -quiet -extra-arg=-Wno-deprecated-declarations $(TIDY_FILES)

format: .env/test.done
	@$(test_tools)/clang-format -i $(cpp_files)
	$(test_tools)/ruff check --select I --fix
	$(test_tools)/ruff format

clean:
	rm -rf build

.env/installer.done: tools/requirements.txt
	$(PYTHON) -m venv --clear .env/installer
	.env/installer/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

.env/build.done: environment.yml
.env/test.done: tests/environment.yml
.env/llama_cpp.done: tests/llama_cpp.yml
.env/build.done .env/test.done .env/llama_cpp.done: | .env/installer.done
	.env/installer/bin/python tools/create_environment.py $^ $(basename $@)
	touch $@

# conda-forge has no recent xgrammar, so it is built from its source package and installed beside the other libraries.
.env/xgrammar.done: cmake/xgrammar/CMakeLists.txt cmake/xgrammar/requirements.txt .env/build.done
	rm -rf .env/xgrammar
	.env/installer/bin/python -m pip download --quiet --disable-pip-version-check --no-deps --dest .env/xgrammar \
	  --requirement cmake/xgrammar/requirements.txt
	$(build_tools)/cmake -S cmake/xgrammar -B .env/xgrammar -G Ninja --log-level=WARNING \
	  -DCMAKE_INSTALL_PREFIX="$(CURDIR)/.env/build" -DCMAKE_MAKE_PROGRAM="$(CURDIR)/$(build_tools)/ninja" \
	  -DCMAKE_CXX_COMPILER_LAUNCHER="$(CURDIR)/$(build_tools)/ccache" -DCMAKE_INSTALL_MESSAGE=NEVER
	$(build_tools)/ninja -C .env/xgrammar -j$(JOBS) install
	rm -rf .env/xgrammar
	touch $@
