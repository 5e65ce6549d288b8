# `cargo run` and `cargo test` need nothing installed. These targets need other programs, and install them (Debian).

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
VENV := target/venv
JS := target/js
PYTHON_FILES := docs/examples tests/outside
GUEST := target/guest/hatchway-guest
FIELD_TESTS := $(sort $(shell grep -oE '\w+::\w+' tests/field-failures.md))
FUZZ_TARGETS := $(shell grep -oP 'Target . name: "\K\w+' fuzz/src/lib.rs)
FUZZ_SECONDS = 600
PROFILE = release
E2E_TESTS := cargo test --locked --test e2e --no-run 2>&1 | grep -o 'target/debug/deps/e2e-[0-9a-f]*'
# A repository of the files as they are now, committed or not.
SNAPSHOT := git --git-dir=target/source.git --work-tree=. -c user.name=make -c user.email=make@localhost
RELEASE := cargo build --release --locked --bins --example witness
BENCH := $(RELEASE) && target/release/hatchway-bench

# Installs whichever packages are missing.
apt = dpkg -s $(1) >/dev/null 2>&1 || { $(SUDO) apt-get update -qq \
	&& $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(1); }

# Has cargo run a suite as root, with these variables.
as_root = --config 'target."cfg(unix)".runner = "$(SUDO) env $(1)"'

.PHONY: lint guest vm ssh test-outside test-e2b test-apps test-vm test-fleet dist bench-vm bench-operations bench bench-moves bench-capacity soak fuzz test-security

lint: $(VENV)/installed $(JS)/copied
	cargo fmt --all --check
	$(call apt,g++)
	cargo clippy --locked --all-targets --test outside --test vm --test fleet --features hatchway-fuzz/libfuzzer-sys -- -D warnings
	$(VENV)/bin/ruff check $(PYTHON_FILES)
	$(VENV)/bin/ruff format --check $(PYTHON_FILES)
	$(VENV)/bin/mypy --strict --cache-dir target/mypy $(PYTHON_FILES)
	cd $(JS) && npx eslint . && npx tsc

test-outside: $(VENV)/installed
	$(call apt,chromium curl prometheus)
	cargo build --locked --examples
	cargo test --locked --test outside -- --skip e2b:: --skip apps:: --skip security::

test-e2b: $(VENV)/installed $(JS)/copied
	$(call apt,chromium tmux vim)
	cargo build --locked --examples
	cargo test --locked --test outside e2b::

test-apps: $(VENV)/installed $(JS)/copied ssh
	$(call apt,chromium postgresql)
	cargo build --locked --examples
	test $$(cargo test --locked --test e2e -- --list --exact $(FIELD_TESTS) | grep -c ': test$$') = $(words $(FIELD_TESTS))
	cargo test --locked --test e2e -- --exact $(FIELD_TESTS)
	cargo test --locked --test outside apps::

test-security: $(VENV)/installed target/deny/bin/cargo-deny
	$(call apt,openssl)
	cargo fetch --locked
	target/deny/bin/cargo-deny --locked --offline check licenses bans sources
	cargo build --locked --examples
	cargo test --locked --test outside security::

# The agent for VM images, at $(GUEST).
guest:
	cargo rustc --locked --profile guest --package hatchway-guest --bin hatchway-guest -- -C target-feature=+crt-static

vm: guest target/vm/kernel
	cargo build --locked --examples
	tests/vm/image.sh target/vm $(GUEST) target/debug/examples/witness

test-vm: vm $(VENV)/installed
	test $$(stat -c %s $(GUEST)) -lt $$((6 << 20)) && ! readelf --dynamic $(GUEST) | grep NEEDED
	cargo test --locked --test vm $(call as_root)

# It packs and installs the debug build, which takes minutes less. With PROFILE=release it tests what `make dist` makes.
test-fleet: PROFILE = dev
test-fleet: dist target/kube/bin/helm
	$(call apt,curl haproxy iproute2 openssl postgresql systemd)
	git init --quiet --bare target/source.git && $(SNAPSHOT) add --all && $(SNAPSHOT) commit --quiet --allow-empty --message=snapshot
	@# Cargo takes sources from git never to change, and would reuse an earlier snapshot's crates.
	rm -rf target/installing/debug/.fingerprint/hatchway*
	cargo install --locked --force --git file://$(CURDIR)/target/source.git hatchway --profile $(PROFILE) \
		--root target/installed --target-dir target/installing --config 'profile.dev.package."*".opt-level=0'
	cargo build --locked --examples
	cargo test --locked --test fleet $(call as_root,E2E_TESTS='"$$($(E2E_TESTS))"')

# A tarball and a .deb, in target/dist.
dist: guest
	cargo build --locked --profile $(PROFILE)
	rm -rf target/dist
	deploy/package.sh target/$(PROFILE:dev=debug)/hatchway $(GUEST) target/dist

bench-vm: guest target/vm/kernel
	$(RELEASE)
	tests/vm/image.sh target/vm $(GUEST) target/release/examples/witness
	$(SUDO) target/release/hatchway-bench vm

bench:
	$(call apt,nginx-light libnginx-mod-http-lua lua-cjson libsodium23 nghttp2-client haproxy postgresql)
	$(BENCH) tables --docs docs

bench-operations: ssh
	$(BENCH) operations

bench-moves:
	$(BENCH) moves

bench-capacity:
	$(BENCH) capacity

# Each parser for FUZZ_SECONDS. `make -j fuzz` runs them together, and `make fuzz-host` runs one.
fuzz: $(addprefix fuzz-,$(FUZZ_TARGETS))

fuzz-%: fuzzer
	mkdir -p target/fuzz/$*
	FUZZ_TARGET=$* FUZZ_CORPUS=target/fuzz/$* target/fuzz/*/release/parsers target/fuzz/$* -artifact_prefix=target/fuzz/$*- \
		-max_total_time=$(FUZZ_SECONDS) -timeout=20 -rss_limit_mb=1024 -verbosity=0 -print_final_stats=1

.PHONY: fuzzer
fuzzer: target/cargo-fuzz/bin/cargo-fuzz
	CARGO_PROFILE_RELEASE_LTO=false $< build --sanitizer none --debug-assertions --codegen-units 16 \
		--features libfuzzer-sys --target-dir target/fuzz

target/cargo-fuzz/bin/cargo-fuzz:
	cargo install --locked --debug cargo-fuzz@0.13.2 --root target/cargo-fuzz

soak:
	$(BENCH) soak

# A server that root runs demands this user.
ssh: target/sshd/usr
	$(call apt,openssh-client libwrap0)
	test -n "$(SUDO)" || id sshd >/dev/null 2>&1 || useradd --system --home-dir /run/sshd --shell /usr/sbin/nologin sshd

# Unpacked and not installed, since installing it would start a server.
target/sshd/usr:
	apt-cache show openssh-server >/dev/null 2>&1 || $(SUDO) apt-get update -qq
	mkdir -p target/sshd && cd target/sshd && apt-get -qq download openssh-server && dpkg-deb --extract *.deb .

target/deny/bin/cargo-deny:
	micromamba create -y -q -p $(CURDIR)/target/deny -c conda-forge cargo-deny=0.19

target/kube/bin/helm:
	micromamba create -y -q -p $(CURDIR)/target/kube -c conda-forge kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm etcd

target/vm/kernel: tests/vm/install.sh
	$< target/vm
	touch $@

$(JS)/installed: tests/outside/js/package.json
	command -v npm >/dev/null || { $(call apt,npm); }
	mkdir -p $(JS) && cp $< $(JS) && cd $(JS) && npm install --silent --no-audit --no-fund
	touch $@

# Beside their packages. The example's script is taken out of its page, to be linted and type-checked.
$(JS)/copied: $(JS)/installed $(wildcard tests/outside/js/*) docs/examples/terminal.html
	cp $(filter-out $<,$^) $(JS)
	sed -e '1,/<script/d; /<\/script/,$$d; s|\./node_modules/\(.*\)/lib/.*"|\1"|' $(JS)/terminal.html >$(JS)/terminal.js
	touch $@

$(VENV)/installed: tests/outside/requirements.txt
	python3 -c 'import ensurepip' 2>/dev/null || { $(call apt,python3-venv); }
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	touch $@
