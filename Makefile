PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

# The folder of public evaluation sets that the benchmarks read: see docs/performance.md.
DATA ?= ../shared/data

# A real inference server for the slow tests. This build still ships the converter to GGUF.
LLAMA_CPP ?= $(CURDIR)/.venv/llama.cpp
MINIO ?= $(CURDIR)/.venv/minio

.PHONY: demo test test-slow check format venv schema bench published

demo: venv
	python -m ckpteval.demo
	snakemake --cores 2

# The tests start hundreds of processes, so the source is compiled once for all of them. They also
# wait for jobs and servers, so three workers keep two cores busy.
test: venv
	python -m compileall -q workflow/ckpteval tests/support
	pytest -m "not slow" -n 3 --dist loadgroup $(ARGS)

test-slow: venv
	python -m pip install --quiet --requirement envs/requirements-slow.txt
	python -m pip install --quiet --no-deps --upgrade --target .venv/trainers \
		--requirement envs/requirements-trainers.txt
	-test -d $(LLAMA_CPP) || micromamba create -qy -p $(LLAMA_CPP) -c conda-forge 'llama.cpp=8646=cpu*'
	-test -d $(MINIO) || micromamba create -qy -p $(MINIO) -c conda-forge minio-server
	PATH="$$PATH:$(MINIO)/bin" CKPTEVAL_TEST_LLAMA_CPP=$(LLAMA_CPP) pytest -m slow $(ARGS)

check: venv
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-cache
	snakefmt --check Snakefile workflow/Snakefile workflow/rules
	snakemake --lint

format: venv
	ruff check --fix --quiet --exit-zero .
	ruff format .
	snakefmt Snakefile workflow/Snakefile workflow/rules

schema: venv
	ckpteval schema > configs/config.schema.json

bench: venv
	python benchmarks/sweep.py --data $(abspath $(DATA)) $(ARGS)

bench-race: venv
	python benchmarks/race.py --data $(abspath $(DATA)) $(ARGS)

bench-parts: venv
	python benchmarks/parts.py --data $(abspath $(DATA)) $(ARGS)

bench-scale bench-adapters bench-console bench-publish bench-tokens: bench-%: venv
	python benchmarks/$*.py $(ARGS)

published: venv
	python benchmarks/published.py --data $(abspath $(DATA))

venv: .venv/installed

.venv/installed: pyproject.toml envs/requirements.txt
	@echo "Installing into .venv, which takes a few minutes"
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement envs/requirements.txt --editable ".[datasets,lm-eval,math,mlflow,s3,dev]"
	touch $@
