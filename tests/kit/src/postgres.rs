//! Debian's PostgreSQL, in a directory of its own and on a Unix socket there.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

/// Names a server's socket directory. Each `up` of the tests' then keeps its store in a database of its own there.
pub const VARIABLE: &str = "TEST_POSTGRES";

pub struct Postgres(TempDir);

impl Postgres {
    pub fn start() -> Self {
        let postgres = Self(TempDir::new().unwrap());
        std::fs::set_permissions(&postgres.0, PermissionsExt::from_mode(0o777)).unwrap();
        assert!(postgres.run("initdb --no-sync -A trust -U tester -E UTF8 data"));
        postgres.tell("start");
        postgres
    }

    pub fn dir(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    /// `start`, `restart` or `stop`.
    pub fn tell(&self, what: &str) {
        assert!(self.run(&format!("pg_ctl -D data -l log -m fast -o \"-k $PWD -h '' -N 500\" {what}")));
    }

    fn run(&self, command: &str) -> bool {
        let user = if nix::unistd::geteuid().is_root() {
            "setpriv --reuid=postgres --regid=postgres --clear-groups"
        } else {
            ""
        };
        let script = format!("PATH=$PATH:$(echo /usr/lib/postgresql/*/bin | tr ' ' :); {user} {command} >/dev/null");
        Command::new("sh").args(["-c", &script]).current_dir(&self.0).status().unwrap().success()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.run("pg_ctl -D data -m immediate stop");
    }
}

/// The URL of a new, empty database on the server in `dir`.
pub fn database(dir: &str) -> String {
    let name = format!("test_{}", hatchway_api::secret::random_hex(6));
    assert!(Command::new("createdb").args(["-h", dir, "-U", "tester", &name]).status().unwrap().success());
    format!("postgres://tester@localhost/{name}?host={dir}")
}
