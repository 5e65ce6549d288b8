//! The bridge runs beside one VMM, as its user. It connects to the VMM's socket, checks that the VMM is what answered,
//! and passes the connected socket to netgtw. It copies no bytes.

pub(crate) mod handover;
pub(crate) mod process;
mod socket;
mod vmm;
mod vsock;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hatchway_node::listen::{self, Listening};
use hatchway_policy::{Activation, SandboxId};
use rustix::process::getuid;
use tokio::net::UnixStream;

use self::handover::Statement;

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// The sandbox that the VMM runs
    #[arg(long, value_name = "ID")]
    pub sandbox: SandboxId,
    /// The name of this launch of the VMM, as it will be registered
    #[arg(long)]
    pub activation: Activation,
    /// The Unix socket that netgtw connects to
    #[arg(long, value_name = "PATH")]
    pub socket: PathBuf,
    /// The VMM's Unix socket for VSOCK
    #[arg(long, value_name = "PATH")]
    pub vsock: PathBuf,
    /// The user id that netgtw runs as. Root and the bridge's own user are always served
    #[arg(long, value_name = "UID")]
    pub netgtw_user: Option<u32>,
    #[command(flatten)]
    vmm: vmm::Source,
}

/// Serves until the VMM exits, or it is told to stop.
pub async fn run(settings: Settings) -> Result<()> {
    let stop = listen::told_to_stop()?;

    let listener = hatchway_tunnel::unix::listen(&settings.socket).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", settings.socket.display()))?;
    let mut vmm = settings.vmm.find().await?;
    let (settings, vmm_pid) = (Arc::new(settings), vmm.pid);
    tracing::info!(vmm_pid, "serving a VMM");
    Listening::default().announce();

    let serving = async {
        loop {
            match listener.accept().await {
                Ok((netgtw, _)) => drop(tokio::spawn(serve(settings.clone(), vmm_pid, netgtw))),
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    };
    tokio::select! {
        biased;
        exited = vmm.exited() => return exited,
        () = stop => {}
        () = serving => {}
    }
    vmm.release().await
}

async fn serve(settings: Arc<Settings>, vmm_pid: i32, netgtw: UnixStream) -> Result<()> {
    let user = netgtw.peer_cred()?.uid();
    let connected = if [Some(0), Some(getuid().as_raw()), settings.netgtw_user].contains(&Some(user)) {
        vsock::connect(&settings.vsock, vmm_pid).await
    } else {
        Err(handover::unreadable(format!("the bridge does not serve user {user}; name it with --netgtw-user")))
    };
    if let Err(refused) = &connected {
        hatchway_node::limited!(warn, reason = %refused.reason, detail = refused.detail, "refused a link");
    }
    let (sandbox, activation) = (settings.sandbox.clone(), settings.activation.clone());
    let statement = Statement { sandbox, activation, refused: connected.as_ref().err().cloned() };
    handover::send(&netgtw, &statement, connected.ok()).await
}
