# `sudo make install` must find what its caller has built.
CACHE := $(if $(SUDO_USER),$(shell getent passwd "$(SUDO_USER)" | cut -d: -f6),$(HOME))/.cache/nuthatch

export CARGO_TARGET_DIR ?= $(CACHE)/target
export NUTHATCH_TOOLS ?= $(CACHE)/tools
export NUTHATCH_BASELINES ?= $(CACHE)/baselines
export NUTHATCH_DEMO_RPC = $(value RPC)
export PATH := $(HOME)/.cargo/bin:$(NUTHATCH_TOOLS)/nodejs/bin:$(PATH)

major = $(shell $(1) --version 2>/dev/null | sed 's/[^0-9]*\([0-9]*\).*/\1/')

# PG=17 picks a major version: the system's if it has that one, or else one that `setup` fetches.
ifdef PG
ifneq ($(words $(PG)) $(filter 15 16 17 18,$(PG)),1 $(PG))
$(error PG must be 15, 16, 17 or 18)
endif
ifneq ($(call major,pg_config),$(PG))
PG_CONFIG := $(or $(wildcard /usr/lib/postgresql/$(PG)/bin/pg_config),$(NUTHATCH_TOOLS)/pg$(PG)/bin/pg_config)
else
PG_CONFIG := pg_config
endif
endif
PG_CONFIG ?= pg_config
export PG PG_CONFIG

VERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" nuthatch.control)
OUT := $(CARGO_TARGET_DIR)/release
DIST ?= dist
INSTALL_SQL := $(patsubst %,sql/install/%.sql,catalog functions views roles analyst dialect)
# Joins the preamble and the files $(1) into the extension script `nuthatch--$(2)`.
install_script = sed 's/@VERSION@/$(VERSION)/' sql/preamble.sql $(1) \
	| install -m 644 /dev/stdin "$(DESTDIR)$(SHAREDIR)/extension/nuthatch--$(2)"

# These are expanded when a recipe runs, which is after `setup` has installed Postgres.
PG_MAJOR = $(call major,$(PG_CONFIG))
PKGLIBDIR = $(shell $(PG_CONFIG) --pkglibdir)
SHAREDIR = $(shell $(PG_CONFIG) --sharedir)
PGRX_PG_CONFIG = $(if $(filter -ftree-vectorize,$(shell $(PG_CONFIG) --cflags)),$(CURDIR)/scripts/filter-pg-config,$(PG_CONFIG))
CARGO = PGRX_PG_CONFIG_PATH="$$(command -v "$(PGRX_PG_CONFIG)")" cargo
# Every command selects the same packages and features, so that they all share one build.
SELECT = --release --locked --workspace --no-default-features --features nuthatch/pg$(PG_MAJOR)

.PHONY: build setup tools built install package demo test bench fixture lint

build: setup
	@rm -f "$(OUT)/built-for"
	$(CARGO) build $(SELECT)
	@echo $(PG_MAJOR) > "$(OUT)/built-for"

setup:
	scripts/setup

tools: setup
	scripts/tools test

# It builds only if it must, so that `make && sudo make install` does not build as root.
built:
	@[ -n "$(PG_MAJOR)" ] && [ "$$(cat "$(OUT)/built-for" 2>/dev/null)" = "$(PG_MAJOR)" ] \
		&& [ -z "$$(find Cargo.* extension bgworker crates -newer "$(OUT)/built-for" -type f)" ] || $(MAKE) build

install: built
	install -D -m 755 "$(OUT)/libnuthatch.so" "$(DESTDIR)$(PKGLIBDIR)/nuthatch.so"
	install -D -m 644 nuthatch.control "$(DESTDIR)$(SHAREDIR)/extension/nuthatch.control"
	$(call install_script,$(INSTALL_SQL),$(VERSION).sql)
	$(foreach script,$(wildcard sql/upgrade/*.sql),$(call install_script,$(script),$(notdir $(script))) &&) true

package: built
	scripts/package $(VERSION) $(PG_MAJOR) "$(DIST)"

demo: build
	@scripts/with-postgres "$(OUT)/demo"

test: build tools
	scripts/with-postgres env $(CARGO) test $(SELECT) --tests --no-fail-fast -- $(ONLY)

# BASELINE=<commit> also runs each scenario on that commit, and compares the two.
bench: build
	scripts/tools bench
	$(if $(BASELINE),scripts/with-baseline "$(BASELINE)") scripts/with-postgres "$(OUT)/bench" $(ARGS)

# Run at a release. The upgrade tests of every later version open what it writes.
fixture: build tools
	scripts/with-postgres "$(OUT)/fixture" tests/releases

lint: tools
	cargo fmt --all --check
	scripts/lint
	$(CARGO) clippy $(SELECT) --all-targets -- -D warnings
