//! The bridge runs beside one VMM, as its user. It connects to the VMM's socket, checks that the VMM is what answered,
//! and passes the connected socket to netgtw. It copies no bytes.

pub(crate) mod handover;
pub(crate) mod process;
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
    /// The VMM's process id. The bridge exits when it does
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(i32).range(1..))]
    pub vmm_pid: i32,
    /// The user id that netgtw runs as. Root and the bridge's own user are always served
    #[arg(long, value_name = "UID")]
    pub netgtw_user: Option<u32>,
}

/// Serves until the VMM exits, or it is told to stop.
pub async fn run(settings: Settings) -> Result<()> {
    let stop = listen::told_to_stop()?;
    let vmm_exit =
        process::exit_of(settings.vmm_pid).with_context(|| format!("cannot watch process {}", settings.vmm_pid))?;
    let listener = hatchway_tunnel::unix::listen(&settings.socket).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", settings.socket.display()))?;
    let settings = Arc::new(settings);
    Listening::default().announce();

    let serving = async {
        loop {
            match listener.accept().await {
                Ok((netgtw, _)) => drop(tokio::spawn(serve(settings.clone(), netgtw))),
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    };
    tokio::select! {
        biased;
        () = vmm_exit => tracing::info!("the VMM has exited"),
        () = stop => {}
        () = serving => {}
    }
    Ok(())
}

async fn serve(settings: Arc<Settings>, netgtw: UnixStream) -> Result<()> {
    let user = netgtw.peer_cred()?.uid();
    let connected = if [Some(0), Some(getuid().as_raw()), settings.netgtw_user].contains(&Some(user)) {
        vsock::connect(&settings.vsock, settings.vmm_pid).await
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
