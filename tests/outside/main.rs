//! The suites that need other programs. `make test-outside`, `test-e2b` and `test-apps` each install those of
//! one part of this, and run it.

mod apps;
mod clients;
mod e2b;
mod orchestrator;
mod prometheus;
mod security;

use std::path::{Path, PathBuf};
use std::process::Command;

use hatchway_testkit::{Programs, Up, process};

fn programs() -> Programs {
    Programs::beside(env!("CARGO_BIN_EXE_hatchway"))
}

async fn up() -> Up {
    Up::start(programs(), &[], &[]).await
}

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn python(script: &str) -> Command {
    let mut command = process::command(source("target/venv/bin/python"));
    command.arg(source(script));
    command
}

/// The standard output of a command that must succeed.
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}; run this through make"));
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?}\n{out}\n{err}");
    out
}
