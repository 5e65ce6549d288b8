//! OpenSSH, as an app and as a peer. `make` unpacks the server.

use std::path::{Path, PathBuf};
use std::process::Command;

pub struct Ssh(PathBuf);

impl Ssh {
    /// With its keys and its home in `dir`.
    pub fn new(dir: PathBuf) -> Self {
        std::fs::create_dir(&dir).unwrap();
        let made =
            Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(dir.join("key")).status();
        assert!(made.unwrap().success());
        // Root's server demands it. No other may make it, or needs it.
        _ = std::fs::create_dir_all("/run/sshd");
        Self(dir)
    }

    /// The command that serves on loopback. No start-up file of the user's is read.
    pub fn server(&self, port: u16) -> Vec<String> {
        let (sshd, dir) =
            (Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/sshd/usr/sbin/sshd"), self.0.display());
        let options = [
            format!("ListenAddress=127.0.0.1:{port}"),
            format!("HostKey={dir}/key"),
            format!("AuthorizedKeysFile={dir}/key.pub"),
            format!("SetEnv=HOME={dir}"),
        ];
        let fixed = ["PidFile=none", "StrictModes=no", "Subsystem=sftp internal-sftp"].map(String::from);
        let options = options.into_iter().chain(fixed).map(|option| format!("-o{option}"));
        [sshd.display().to_string(), "-Def/dev/null".into()].into_iter().chain(options).collect()
    }

    /// `ssh` or `scp`.
    pub fn client(&self, program: &str) -> Command {
        let mut command = crate::process::command(program);
        command.args([
            "-F/dev/null",
            "-oStrictHostKeyChecking=no",
            "-oUserKnownHostsFile=/dev/null",
            "-oLogLevel=error",
        ]);
        command.args(["-oBatchMode=yes", "-i"]).arg(self.0.join("key"));
        command
    }
}
