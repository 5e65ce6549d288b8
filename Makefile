# `cargo run` and `cargo test` need nothing installed. These targets need other programs, and install them (Debian).

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
VENV := target/venv
PYTHON_FILES := docs/examples tests/outside
GUEST := target/guest/hatchway-guest
BENCH := cargo build --release --locked && target/release/hatchway-bench

# Installs whichever packages are missing.
apt = dpkg -s $(1) >/dev/null 2>&1 || { $(SUDO) apt-get update -qq \
	&& $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(1); }

.PHONY: lint guest vm test-outside test-vm bench-vm bench bench-moves bench-capacity soak

lint: $(VENV)/installed
	cargo fmt --all --check
	cargo clippy --locked --all-targets --test outside --test vm -- -D warnings
	$(VENV)/bin/ruff check $(PYTHON_FILES)
	$(VENV)/bin/ruff format --check $(PYTHON_FILES)
	$(VENV)/bin/mypy --strict --cache-dir target/mypy $(PYTHON_FILES)

test-outside: $(VENV)/installed
	$(call apt,chromium curl prometheus)
	cargo build --locked --examples
	cargo test --locked --test outside

# The agent for VM images, at $(GUEST).
guest:
	cargo rustc --locked --profile guest --package hatchway-guest --bin hatchway-guest -- -C target-feature=+crt-static

vm: guest target/vm/kernel
	cargo build --locked --examples
	tests/vm/image.sh target/vm $(GUEST) target/debug/examples/witness

test-vm: vm
	test $$(stat -c %s $(GUEST)) -lt $$((6 << 20)) && ! readelf --dynamic $(GUEST) | grep NEEDED
	cargo test --locked --test vm --config 'target."cfg(unix)".runner = "$(SUDO) env"'

bench-vm: guest target/vm/kernel
	cargo build --release --locked --bins --example witness
	tests/vm/image.sh target/vm $(GUEST) target/release/examples/witness
	$(SUDO) target/release/hatchway-bench vm

bench:
	$(call apt,nginx-light libnginx-mod-http-lua lua-cjson libsodium23 nghttp2-client)
	$(BENCH) requests

bench-moves:
	$(BENCH) moves

bench-capacity:
	$(BENCH) capacity

soak:
	$(BENCH) soak

target/vm/kernel: tests/vm/install.sh
	$< target/vm
	touch $@

$(VENV)/installed: tests/outside/requirements.txt
	python3 -c 'import ensurepip' 2>/dev/null || { $(call apt,python3-venv); }
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	touch $@
