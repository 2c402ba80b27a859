EXTRAS := rl,ray,pettingzoo,minari,tianshou,torchrl,pandas
BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: setup demo test test-lowest lint docs constraints

setup: .venv/installed

# Any python3 can install uv. It runs outside the checkout, where pyenv would require the one in .python-version.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

# uv finds or downloads the interpreter in .python-version.
# Bytecode is compiled once, or with PYTHONDONTWRITEBYTECODE each process would spend seconds on torch.
# On Linux, PyPI's torch brings several GB of CUDA libraries. UV_TORCH_BACKEND=cpu in the environment avoids them.
.venv/installed: pyproject.toml constraints.txt .python-version | $(filter .uv/%,$(UV))
	"$(UV)" venv --quiet --allow-existing --seed .venv
	"$(UV)" pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt --editable ".[$(EXTRAS),docs,dev]"
	touch $@

demo: setup
	$(BIN)/mar-gym demo --out runs/demo
	$(BIN)/mar-gym demo --topology sndlib/germany50 --out runs/demo-germany50

test: setup
	$(BIN)/$(PYTEST)

# The tests again, with each dependency at the lowest version that pyproject.toml allows.
test-lowest: | $(filter .uv/%,$(UV))
	"$(UV)" venv --quiet --clear .venv-lowest
	"$(UV)" pip install --quiet --compile-bytecode --python .venv-lowest --resolution lowest-direct --editable ".[$(EXTRAS)]"
	"$(UV)" pip install --quiet --python .venv-lowest hypothesis ipykernel nbclient openpyxl pyarrow pytest pytest-xdist
	.venv-lowest/bin/$(PYTEST)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site in build/site. Any warning, such as a broken link or anchor, fails the build.
docs: setup
	rm -rf build/site build/doctrees
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs/site --doctree-dir build/doctrees . build/site

# Upgrade constraints.txt to the latest releases. CUDA packages are omitted, as they follow the build of torch.
constraints: | $(filter .uv/%,$(UV))
	"$(UV)" pip compile --quiet --all-extras --no-header --no-annotate pyproject.toml > constraints.new
	echo "# The tested versions, from make constraints. pyproject.toml has the ranges." > constraints.txt
	grep -Ev '^(cuda-|nvidia-|triton=)' constraints.new >> constraints.txt
	rm constraints.new
