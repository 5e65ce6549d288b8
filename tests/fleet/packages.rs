//! Each way to install Hatchway, outside the checkout.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use hatchway_testkit::process::{self, Started};
use hatchway_testkit::vm::{VMM_USER, as_user};
use tempfile::TempDir;

use crate::{output, sh, source};

/// `up`, a request, a move and a command, as root and as a user with no privilege.
async fn does_the_main_job(program: &Path) {
    for user in [0, VMM_USER] {
        let home = TempDir::new().unwrap();
        std::os::unix::fs::chown(&home, Some(user), Some(user)).unwrap();
        let hatchway = |words: &str| {
            let [setpriv, flags @ ..] = as_user(user);
            let mut command = process::command(setpriv);
            command.args(flags).arg(program).args(words.split(' ')).current_dir(&home);
            command.env_clear().env("HOME", home.path()).env("PATH", "/usr/bin:/bin");
            command
        };
        let mut up =
            Started::spawn(&mut hatchway("up --https 127.0.0.1:0 --http 127.0.0.1:0"), &home.path().join("log"));
        let curl = up.line(|line| line.starts_with("curl ")).await.unwrap();
        output(&mut hatchway("sandbox move demo"));
        let answer = sh(&format!("{curl} -si"));
        assert!(answer.contains("hatchway-generation: 2") && answer.contains("Hello from the sandbox"), "{answer}");
        assert_eq!(output(&mut hatchway("exec demo -- id -u")), format!("{user}\n"));
        assert!(up.interrupt());
    }
}

fn scratch() -> TempDir {
    let dir = TempDir::new().unwrap();
    std::fs::set_permissions(&dir, PermissionsExt::from_mode(0o755)).unwrap();
    dir
}

#[tokio::test]
async fn the_deb_and_the_tarball_install_and_work() {
    let (dir, dist) = (scratch(), source("target/dist"));
    let (root, dist) = (dir.path().display(), dist.display());
    sh(&format!(
        "cd {root}; mkdir -p deb/var/lib/dpkg/info deb/var/lib/dpkg/updates tar; touch deb/var/lib/dpkg/status
         dpkg --root={root}/deb --log=log --force-depends --force-script-chrootless --install {dist}/*.deb
         tar --extract --strip-components=1 --directory=tar --file={dist}/$(basename {dist}/*.tar.gz)"
    ));
    for prefix in ["deb/usr", "tar"].map(|prefix| dir.path().join(prefix)) {
        does_the_main_job(&prefix.join("bin/hatchway")).await;
        let prefix = prefix.display();
        assert!(sh(&format!("chroot {prefix}/bin /hatchway-guest --help")).contains("--vsock"), "it needs no library");
        assert!(
            sh(&format!("bash -c '. {prefix}/share/bash-completion/completions/hatchway; complete -p hatchway'"))
                .contains("_hatchway")
        );
        let units = format!(
            "cd {root}; for unit in {prefix}/lib/systemd/system/*; do sed 's|/usr/bin/hatchway|{prefix}/bin/hatchway|' $unit > $(basename $unit); done"
        );
        assert_eq!(sh(&format!("{units}; systemd-analyze verify ./*.service 2>&1")), "");
    }
}

#[tokio::test]
async fn what_cargo_installs_from_git_works() {
    let dir = scratch();
    sh(&format!("install {} {}", source("target/installed/bin/hatchway").display(), dir.path().display()));
    does_the_main_job(&dir.path().join("hatchway")).await;
}
