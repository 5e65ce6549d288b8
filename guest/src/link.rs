//! Greets a gateway, and serves its link.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use hatchway_policy::Execution;
use hatchway_policy::record::Environment;
use hatchway_tunnel::Broken;
use hatchway_tunnel::connection::{self, Pings};
use hatchway_tunnel::hello::{self, GuestHello, HostHello, Welcome};
use hatchway_tunnel::open::{GatewayCall, Incoming};
use hatchway_tunnel::read_ahead::ReadAhead;
use hatchway_tunnel::signal::{Listener, Signal};
use hatchway_tunnel::socket::Socket;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

use crate::{Guest, carry};

pub const GREETING_LIMIT: Duration = Duration::from_secs(10);

/// The execution that the guest last served.
pub struct Serving {
    execution: Execution,
    environment: Environment,
    link: Weak<Link>,
    /// Ends the link when this is replaced.
    _replaced: DropGuard,
}

impl Guest {
    pub async fn serve(self: Arc<Self>, mut socket: Socket) -> Result<(), Broken> {
        let last_served = self.serving.lock().as_ref().map(|last| last.execution.sandbox.clone());
        hello::write(&mut socket, &GuestHello { last_served }).await?;
        let host: HostHello = timeout(GREETING_LIMIT, hello::read(&mut socket)).await.map_err(|_| Broken::Silent)??;
        let (link, hold) = (Arc::new(Link::default()), host.hold);
        let replaced = self.become_execution(host, &link)?;
        hello::write(&mut socket, &Welcome {}).await?;

        let unclaimed = self.parked.ids();
        let (guest, served) = (self.clone(), link.clone());
        let serving =
            connection::serve(ReadAhead::new(socket), Pings::OnlyAnswer, move |call| guest.answer(call, &served));
        // In a task of its own, so that each frame does not poll what follows.
        let serving = AbortOnDropHandle::new(tokio::spawn(serving));
        // Timed from here, and not from the park: the sandbox may have been frozen in between.
        let expiry = async {
            if !unclaimed.is_empty() {
                sleep(hold).await;
                if !link.is_draining() {
                    self.parked.reset(&unclaimed);
                }
            }
            replaced.cancelled().await;
        };
        tokio::select! {
            ended = serving => ended.unwrap_or(Err(Broken::Reset)),
            () = expiry => Ok(()),
            () = replaced.cancelled() => Ok(()),
        }
    }

    /// Ends the link before. The token is cancelled when this one is replaced in its turn.
    fn become_execution(&self, host: HostHello, link: &Arc<Link>) -> Result<CancellationToken, Broken> {
        let HostHello { execution, environment, .. } = host;
        let mut serving = self.serving.lock();
        match serving.as_ref().map(|last| &last.execution) {
            // A fork: the parked streams are the original's.
            Some(last) if last.sandbox != execution.sandbox => self.parked.reset(&self.parked.ids()),
            // A worker that has not heard of its retirement must not take the guest back from its successor.
            Some(last) if last.generation > execution.generation => return Err(Broken::Reset),
            _ => {}
        }
        let replaced = CancellationToken::new();
        *serving = Some(Serving {
            execution,
            environment,
            link: Arc::downgrade(link),
            _replaced: replaced.clone().drop_guard(),
        });
        Ok(replaced)
    }

    pub fn environment(&self) -> Environment {
        self.serving.lock().as_ref().map(|serving| serving.environment.clone()).unwrap_or_default()
    }

    /// False during a move, when no client can be reached.
    pub fn is_linked(&self) -> bool {
        self.serving.lock().as_ref().and_then(|serving| serving.link.upgrade()).is_some_and(|link| !link.is_draining())
    }

    fn answer(self: &Arc<Self>, mut call: Incoming, link: &Arc<Link>) {
        match call.read() {
            Some(GatewayCall::Open(open)) => match open.resume {
                None => drop(tokio::spawn(carry::open(self.clone(), call, open, link.seat()))),
                Some(resume) => self.parked.claim(call, open, resume, link.seat()),
            },
            Some(GatewayCall::Drain) => {
                link.draining.store(true, Ordering::Release);
                link.signal.raise();
                let link = link.clone();
                tokio::spawn(async move {
                    link.seats.closed().await;
                    call.answer(&());
                });
            }
            None => {}
        }
    }
}

#[derive(Default)]
struct Link {
    draining: AtomicBool,
    signal: Arc<Signal>,
    /// Has one receiver for each tunnel.
    seats: watch::Sender<()>,
}

impl Link {
    fn seat(self: &Arc<Self>) -> Seat {
        Seat { link: self.clone(), listener: self.signal.listen(), _counted: self.seats.subscribe() }
    }

    fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Acquire)
    }
}

/// One tunnel's place on a link. A drain is confirmed when none is left.
pub struct Seat {
    link: Arc<Link>,
    listener: Listener,
    _counted: watch::Receiver<()>,
}

impl Seat {
    /// Also has the task woken when that changes.
    pub fn is_draining(&mut self, cx: &std::task::Context<'_>) -> bool {
        self.listener.raised(cx);
        self.link.is_draining()
    }
}
