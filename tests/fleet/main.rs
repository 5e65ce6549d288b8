//! A fleet on PostgreSQL, Kubernetes, and the packages. `make test-fleet` installs what they need, and runs this as root.

mod hosts;
mod kubernetes;
mod outages;
mod packages;

use std::path::{Path, PathBuf};
use std::process::Command;

use hatchway_testkit::postgres::{self, Postgres};
use hatchway_testkit::{Programs, Up, process};

/// Moves this thread, and all that it starts, into a network namespace of its own.
async fn up_alone() -> Up {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).expect("this takes root; run it through make");
    sh("ip link set lo up");
    Up::start(Programs::beside(env!("CARGO_BIN_EXE_hatchway")), &[], &[]).await
}

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn sh(script: &str) -> String {
    output(process::command("sh").args(["-ec", script]))
}

/// The standard output of a command that must succeed.
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?}\n{out}\n{err}");
    out
}

#[test]
fn the_end_to_end_tests_pass_on_postgresql() {
    let postgres = Postgres::start();
    let mut tests = Command::new(std::env::var_os("E2E_TESTS").expect("run this through make"));
    // These look into SQLite's own files. The last only waits, on the proxy's clock.
    let skipped = ["backup::", "durability::", "secrets::", "a_gibibyte", "concurrent_misses"]
        .into_iter()
        .flat_map(|test| ["--skip", test]);
    let said = output(tests.env(postgres::VARIABLE, postgres.dir()).arg("--test-threads=4").args(skipped));
    let stores = sh(&format!("psql -h {} -U tester -XAtl | grep -c ^test_", postgres.dir()));
    assert!(stores.trim().parse::<u32>().unwrap() > 90, "{stores} stores for {said}");
}
