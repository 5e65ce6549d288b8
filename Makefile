# `cargo run` and `cargo test` need nothing installed. These targets need other programs, and install them (Debian).

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
VENV := target/venv
PYTHON_FILES := docs/examples tests/outside
BENCH := cargo build --release --locked && target/release/hatchway-bench

# Installs whichever packages are missing.
apt = dpkg -s $(1) >/dev/null 2>&1 || { $(SUDO) apt-get update -qq \
	&& $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(1); }

.PHONY: lint test-outside bench bench-moves bench-capacity soak

lint: $(VENV)/installed
	cargo fmt --all --check
	cargo clippy --locked --all-targets --test outside -- -D warnings
	$(VENV)/bin/ruff check $(PYTHON_FILES)
	$(VENV)/bin/ruff format --check $(PYTHON_FILES)
	$(VENV)/bin/mypy --strict --cache-dir target/mypy $(PYTHON_FILES)

test-outside: $(VENV)/installed
	$(call apt,chromium curl prometheus)
	cargo build --locked --examples
	cargo test --locked --test outside

bench:
	$(call apt,nginx-light libnginx-mod-http-lua lua-cjson libsodium23 nghttp2-client)
	$(BENCH) requests

bench-moves:
	$(BENCH) moves

bench-capacity:
	$(BENCH) capacity

soak:
	$(BENCH) soak

$(VENV)/installed: tests/outside/requirements.txt
	python3 -c 'import ensurepip' 2>/dev/null || { $(call apt,python3-venv); }
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	touch $@
