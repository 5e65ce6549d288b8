//! A real Linux guest under QEMU, placed as a jailer would place it: the VMM is another user's, in its own network and
//! pid namespaces, with its socket at a long path. `make vm` builds what it boots, and it takes root.

use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use hatchway_api::execution::{Registered, Registration};
use hatchway_api::sandbox::NewSandbox;
use hatchway_api::secret::random_hex;
use hatchway_client::Error;
use hatchway_policy::Substrate;
use hatchway_policy::record::Endpoint;
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::process::{self, Signal, Started};
use crate::{App, Up, found, soon, until, vsock};

pub const VMM_USER: u32 = 61_001;
pub const NETGTW_USER: u32 = 61_002;

/// A directory that every user can enter, with copies of programs that they could not reach where they were built.
pub struct Commons(TempDir);

impl Commons {
    pub fn new(up: &Up) -> Self {
        assert!(nix::unistd::geteuid().is_root(), "this takes root; run it through make");
        let commons = Self(TempDir::new().unwrap());
        std::fs::set_permissions(commons.path(""), PermissionsExt::from_mode(0o1777)).unwrap();
        commons.install(&up.programs.hatchway, "hatchway");
        commons
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// As a package manager does it: a new file takes the name.
    pub fn install(&self, program: &Path, name: &str) -> PathBuf {
        // By another process: a file that this one has open for writing is inherited by whatever it forks meanwhile.
        assert!(Command::new("install").arg(program).arg(self.path("next")).status().unwrap().success());
        std::fs::rename(self.path("next"), self.path(name)).unwrap();
        self.path(name)
    }
}

/// The start of a command line that runs the rest as `user`, with no capability.
pub fn as_user(user: u32) -> [String; 4] {
    ["setpriv".into(), format!("--reuid={user}"), format!("--regid={user}"), "--clear-groups".into()]
}

pub struct Vm {
    /// Of the process that owns the VSOCK socket.
    pub vmm_pid: i32,
    pub socket: PathBuf,
    pub bridge: Started,
    /// Its processors stop with it, and the device goes on.
    pub qemu: Started,
    activation: String,
    commons: PathBuf,
    monitor: BufReader<UnixStream>,
    _vmm: Started,
}

impl Vm {
    /// The sandbox `id`, whose app will be the witness in the VM.
    pub async fn sandbox(up: &Up, id: &str) -> App {
        let env = [("GIVEN".into(), "given".into())].into();
        let new = NewSandbox { id: Some(id.parse().unwrap()), env, ..NewSandbox::default() };
        up.orchestrator.create_sandbox(&new).await.unwrap();
        up.reach(id, [8000, 8001], PathBuf::new()).await
    }

    /// Returns when its guest listens. A second VM of the same sandbox has its sockets at the same paths.
    pub async fn boot(up: &Up, commons: &Commons, id: &str) -> Self {
        let cache = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/vm");
        let (activation, jail) = (random_hex(6), commons.path(&"a-long-name-".repeat(10)));
        _ = std::fs::remove_dir_all(&jail);
        std::fs::create_dir(&jail).unwrap();
        chown(&jail, Some(VMM_USER), Some(VMM_USER)).unwrap();

        let device = commons.install(&cache.join("tools/bin/vhost-device-vsock"), "vmm");
        let mut vmm = process::command("unshare");
        vmm.args(["--net", "--pid", "--fork"]).args(as_user(VMM_USER)).arg(device).current_dir(&jail);
        let vmm = Started::spawn(vmm.args(["--socket=device.sock", "--uds-path=v.sock"]), &up.path("vmm.log"));
        until("the VMM listens", async || jail.join("device.sock").exists()).await;
        let vmm_pid = process::family(vmm.pid())[1];
        std::fs::write(jail.join("vmm.pid"), format!("{vmm_pid}\n")).unwrap();

        let (root, console, monitor) = (cache.join("root/usr"), up.path("console.log"), up.path(&activation));
        let mut qemu = process::command(root.join("bin/qemu-system-x86_64"));
        let libraries = ["lib/x86_64-linux-gnu", "../lib/x86_64-linux-gnu"].map(|dir| root.join(dir));
        qemu.env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap()).current_dir(&jail);
        qemu.env("QEMU_MODULE_DIR", root.join("lib/x86_64-linux-gnu/qemu"));
        qemu.args(["-L".into(), root.join("share/seabios"), "-L".into(), root.join("share/qemu")]);
        qemu.args(["-kernel".into(), cache.join("kernel"), "-initrd".into(), cache.join("initramfs")]);
        qemu.args(QEMU.split_whitespace()).args(["-append", &format!("console=ttyS0 quiet panic=-1 {}", vsock::MARK)]);
        qemu.args(["-serial", &format!("file:{}", console.display())]);
        qemu.args(["-qmp", &format!("unix:{},server=on,wait=off", monitor.display())]);
        _ = std::fs::remove_file(&console);
        let qemu = Started::spawn(&mut qemu, &up.path("qemu.log"));
        until("the guest listens", async || std::fs::read_to_string(&console).is_ok_and(|it| it.contains("{}"))).await;
        let monitor = BufReader::new(found("QEMU listens", async || UnixStream::connect(&monitor).await.ok()).await);

        let mut bridge = process::command("nsenter");
        bridge.args(["--net", "--target", &vmm_pid.to_string()]).args(as_user(VMM_USER)).arg(commons.path("hatchway"));
        bridge.args([
            "bridge",
            "--sandbox",
            id,
            "--activation",
            &activation,
            "--netgtw-user",
            &NETGTW_USER.to_string(),
        ]);
        for (flag, file) in [("--socket", "bridge.sock"), ("--vsock", "v.sock"), ("--vmm-pid-file", "vmm.pid")] {
            bridge.arg(flag).arg(jail.join(file));
        }
        let (bridge, _) = Started::ready::<Value>(&mut bridge, &up.path("bridge.log")).await;
        let (socket, commons) = (jail.join("v.sock"), commons.path(""));
        let mut vm = Self { vmm_pid, socket, bridge, activation, commons, monitor, qemu, _vmm: vmm };
        vm.tell("qmp_capabilities").await;
        vm
    }

    /// A QMP command, such as `stop` or `cont`.
    pub async fn tell(&mut self, command: &str) {
        self.monitor.write_all(format!(r#"{{"execute": "{command}"}}"#).as_bytes()).await.unwrap();
        let mut line = String::new();
        while !line.contains(r#""return""#) {
            line.clear();
            assert!(soon("QEMU", self.monitor.read_line(&mut line)).await.unwrap() > 0 && !line.contains("error"));
        }
    }

    /// In place of whichever generation is current.
    pub async fn register(&self, up: &Up, app: &App, worker: &str) -> Result<Registered, Error> {
        let endpoint = Endpoint {
            bridge_socket: self.socket.with_file_name("bridge.sock").display().to_string(),
            bridge_user: VMM_USER,
            vmm_executable: self.commons.join("vmm").display().to_string(),
        };
        let registration = Registration {
            replaces: app.show().await.generation,
            worker: worker.parse().unwrap(),
            substrate: Substrate::Firecracker,
            activation: self.activation.parse().unwrap(),
            endpoint,
            owner: None,
            forked_from: None,
        };
        up.orchestrator.register(&app.id, &registration).await
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        // The first process of a pid namespace heeds no other signal. Its parent has reaped it only if it has exited too.
        if let [_, vmm] = process::family(self._vmm.pid())[..] {
            process::signal(vmm, Signal::SIGKILL);
        }
    }
}

const QEMU: &str = "-machine q35,accel=tcg,memory-backend=memory -cpu max -m 768 -nodefaults -display none -no-reboot
    -object memory-backend-memfd,id=memory,size=768M,share=on
    -chardev socket,id=vsock,path=device.sock -device vhost-user-vsock-pci,chardev=vsock";
