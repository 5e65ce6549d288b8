//! The one connection from a gateway to its guest. Nothing travels on it before the bridge, the VMM and the guest have
//! each been checked against the record.

use std::sync::LazyLock;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hatchway_api::internal::Refused;
use hatchway_node::metrics::{Checkpoint, stage};
use hatchway_policy::admission::Permit;
use hatchway_policy::process::{Expected, Pins, Unverified, verify_guest};
use hatchway_policy::record::Record;
use hatchway_tunnel::connection::{self, Pings};
use hatchway_tunnel::hello::{self, GuestHello, HostHello, Welcome};
use hatchway_tunnel::open::{Caller, GatewayCall, GuestAnswer, Open};
use hatchway_tunnel::read_ahead::ReadAhead;
use hatchway_tunnel::socket::Socket;
use hatchway_tunnel::{Broken, Wire};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::bridge::handover;

/// A paused VM answers nothing at all.
const LIMIT: Duration = Duration::from_secs(5);

pub static BRIDGE: LazyLock<Checkpoint> = LazyLock::new(|| Checkpoint::new("bridge"));

pub struct Link {
    caller: Caller,
    task: AbortOnDropHandle<()>,
    /// Its one receiver goes with the socket.
    running: watch::Sender<()>,
}

impl Link {
    /// The purpose that the guest is given is the one that was admitted, and not the one that was asked for.
    pub async fn open(&self, permit: Permit, open: Open) -> Result<(GuestAnswer, Wire), Broken> {
        self.caller.open(&GatewayCall::Open(Open { purpose: permit.into_purpose(), ..open })).await
    }

    /// Resolves when the guest has no tunnel left.
    pub async fn drain(&self) -> Result<(), Broken> {
        self.caller.ask(&GatewayCall::Drain).await
    }

    pub fn is_alive(&self) -> bool {
        !self.running.is_closed()
    }

    /// When this returns the socket is closed, and what was queued for it is gone.
    pub async fn close(&self) {
        self.task.abort();
        self.running.closed().await;
    }
}

/// A link that has passed every check, and is not yet running.
pub struct Greeted {
    caller: Caller,
    frames: BoxFuture<'static, Result<(), Broken>>,
}

impl Greeted {
    /// `lost` is called if it breaks, and not if it is closed or dropped.
    pub fn start(self, lost: impl FnOnce() + Send + 'static) -> Link {
        let (running, alive) = watch::channel(());
        let task = tokio::spawn(async move {
            let alive = alive;
            _ = self.frames.await;
            drop(alive);
            lost();
        });
        Link { caller: self.caller, task: AbortOnDropHandle::new(task), running }
    }
}

pub async fn establish(record: &Record, expected: Expected<'_>) -> Result<(Pins, Greeted), Refused> {
    checked(record, async {
        let (pins, mut socket) = handover::receive(record, expected).await?;
        let guest: GuestHello = hello::read(&mut socket).await.map_err(guest_failed)?;
        verify_guest(guest.last_served.as_ref(), record).map_err(|reason| Refused {
            reason,
            detail: "the guest last served another sandbox; if it is a fork, name that one as forked_from".into(),
        })?;
        let greeting = async {
            let Record { execution, environment, drain, .. } = record.clone();
            hello::write(&mut socket, &HostHello { execution, hold: drain.hold, environment }).await?;
            let Welcome {} = hello::read(&mut socket).await?;
            Ok(connection::connect(ReadAhead::new(Socket::link(socket.into_std()?)?), Pings::Seldom))
        };
        let (caller, frames) = greeting.await.map_err(guest_failed)?;
        Ok((pins, Greeted { caller, frames: frames.boxed() }))
    })
    .await
}

/// Checks the bridge and the VMM, and leaves the guest's link as it is.
pub async fn verify(record: &Record, expected: Expected<'_>) -> Result<Pins, Refused> {
    checked(record, async { Ok(handover::receive(record, expected).await?.0) }).await
}

async fn checked<T>(record: &Record, checks: impl Future<Output = Result<T, Refused>>) -> Result<T, Refused> {
    let _timer = stage("verify_bridge").start_timer();
    let silent =
        || Refused { reason: Unverified::Unreachable, detail: format!("no answer in {LIMIT:?}; is the VM paused?") };
    let result = timeout(LIMIT, checks).await.unwrap_or_else(|_| Err(silent()));
    match &result {
        Ok(_) => BRIDGE.admitted(),
        Err(Refused { reason, detail }) => {
            BRIDGE.refused("deny", reason.as_str());
            let (sandbox, generation) = (record.execution.sandbox.id.as_str(), record.execution.generation);
            hatchway_node::limited!(warn, sandbox, generation, %reason, detail, "refused an endpoint");
        }
    }
    result
}

fn guest_failed(broken: Broken) -> Refused {
    let reason = if matches!(broken, Broken::Version) { Unverified::Version } else { Unverified::Unreachable };
    Refused { reason, detail: format!("the guest did not complete its greeting: {broken}") }
}
