//! Gets a request, or a parked stream, a new tunnel: through holds, wakes, repairs and reconnections. No request byte
//! is sent until that tunnel has been admitted, so all of this is safe for every method.

use std::sync::Arc;
use std::time::Duration;

use hatchway_api::{Code, now};
use hatchway_policy::grant::{Lapse, Obstacle};
use hatchway_policy::replay::{Next, Tries};
use hatchway_policy::route::{Placement, Route, State, Waiting};
use hatchway_policy::{Execution, Rejection, Signed, Time};
use hatchway_tunnel::memory::{self, Charge};
use hatchway_tunnel::open::{GuestAnswer, Open, ProxyCall, Resume, TunnelId, Verdict};
use hatchway_tunnel::{Broken, Wire};
use tokio::time::{sleep, timeout};

use crate::Core;
use crate::grants::{Entry, Want};
use crate::hold::Held;
use crate::metrics::{self, HOT};
use crate::refusal::Refusal;
use crate::workers::Seat;

const PAUSE: Duration = Duration::from_millis(25);
/// After a worker or a guest could not be reached, how long a newer route is waited for before the one further try.
const RECONNECT_WAIT: Duration = Duration::from_millis(500);

pub struct Journey {
    pub entry: Arc<Entry>,
    pub tries: Tries,
    traveller: Traveller,
    /// A drain can lengthen it.
    deadline: Time,
    /// Calls to control for a capability, since the last wait for a route.
    reissues: u32,
    checked_route: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum Traveller {
    Request {
        navigation: bool,
    },
    Parked(Resume),
    /// A terminal or a watch that lost its tunnel.
    Returning,
}

/// A tunnel that netgtw has admitted and the guest has taken.
pub struct Opened {
    pub id: TunnelId,
    pub wire: Wire,
    pub seat: Seat,
    pub capability: Arc<Signed>,
    pub peer_backlog: usize,
    /// Absent for a parked stream, which has its own.
    pub charge: Option<Charge>,
}

enum Setback {
    Verdict(Verdict),
    Transport,
    /// The route changed before the worker answered.
    Overtaken,
}

impl Journey {
    pub fn new(entry: Arc<Entry>, traveller: Traveller, deadline: Time) -> Self {
        Self { entry, tries: Tries::default(), traveller, deadline, reissues: 0, checked_route: false }
    }

    /// For a request that sets out again.
    pub fn hold_until(&mut self, deadline: Time) {
        self.deadline = deadline;
    }

    pub async fn open(&mut self, core: &Core) -> Result<Opened, Refusal> {
        let (mut repairing, charge) = (false, self.find_room(core)?);
        let opened = loop {
            let admitted = self
                .entry
                .admit(&core.proxy.node.trust(), now(), |pass| (pass.capability().clone(), pass.placement().clone()));
            let step = match admitted {
                Err(obstacle) => self.overcome(core, obstacle).await,
                Ok((capability, placement)) => match self.attempt(core, capability, &placement).await {
                    Ok(opened) => break Ok(Opened { charge, ..opened }),
                    Err(setback) => self.recover(core, setback, &placement, &mut repairing).await,
                },
            };
            if let Err(refusal) = step {
                break Err(refusal);
            }
        };
        if repairing {
            metrics::repairs(if opened.is_ok() { "repaired" } else { "failed" }).inc();
        }
        opened
    }

    fn find_room(&self, core: &Core) -> Result<Option<Charge>, Refusal> {
        let sandbox = &self.entry.sandbox;
        if self.is_request() && sandbox.usage.in_progress() > core.proxy.crowd.most_known() as u64 / 2 {
            let detail = "the sandbox has half of the connections that the proxy can take (--max-connections)";
            return Err(Refusal::new(Code::OverLimit, "sandbox_connections", detail));
        }
        let is_new = !matches!(self.traveller, Traveller::Parked(_));
        Ok(is_new.then(|| sandbox.account().charge(memory::TUNNEL)).transpose()?)
    }

    /// Returns when it is worth checking the request again.
    pub async fn overcome(&mut self, core: &Core, obstacle: Obstacle) -> Result<(), Refusal> {
        match obstacle {
            Obstacle::Rejected(rejection) => {
                HOT.checkpoint.rejected(rejection);
                Err(Refusal::rejected(rejection))
            }
            Obstacle::Renew if self.entry.resolve(Want::Renewal).await => Ok(()),
            Obstacle::Renew if self.is_request() => Err(Refusal::control_unreachable()),
            Obstacle::Renew => self.pause().await,
            Obstacle::Reissue => {
                self.reissues += 1;
                if self.reissues > 2 {
                    self.pause().await.map_err(|_| Refusal::control_unreachable())?;
                }
                self.entry.resolve(Want::Repair).await;
                Ok(())
            }
            Obstacle::Wait => self.hold_while(core, |route| route.running().is_none()).await,
        }
    }

    async fn attempt(&self, core: &Core, capability: Arc<Signed>, placement: &Placement) -> Result<Opened, Setback> {
        let _timer = HOT.tunnel_open.start_timer();
        let resume = if let Traveller::Parked(resume) = self.traveller { Some(resume) } else { None };
        let open = Open { purpose: self.entry.purpose, id: TunnelId::fresh(), resume };
        let call =
            ProxyCall::Open { sandbox: self.entry.sandbox.id.clone(), capability: capability.text().into(), open };
        let opening = async {
            let seat = core.workers.seat(&core.proxy, placement).await.map_err(|_| Setback::Transport)?;
            match seat.caller().open(&call).await {
                Ok((Verdict::Admitted(GuestAnswer::Opened { backlog }), wire)) => {
                    Ok(Opened { id: open.id, wire, seat, capability, peer_backlog: backlog, charge: None })
                }
                Ok((verdict, _)) => Err(Setback::Verdict(verdict)),
                Err(broken) => {
                    hatchway_node::limited!(warn, worker = %placement.execution.worker, %broken, "cannot open a tunnel");
                    if let Broken::Lost = broken {
                        seat.give_up_connection();
                    }
                    Err(Setback::Transport)
                }
            }
        };
        let overtaken = async {
            let mut changes = self.entry.sandbox.changes();
            while self.route().still_leads_to(&placement.execution) && changes.changed().await.is_ok() {}
        };
        tokio::select! {
            biased;
            opened = opening => opened,
            () = overtaken => Err(Setback::Overtaken),
        }
    }

    /// Returns when it is worth another attempt.
    async fn recover(
        &mut self,
        core: &Core,
        setback: Setback,
        tried: &Placement,
        repairing: &mut bool,
    ) -> Result<(), Refusal> {
        let verdict = match setback {
            Setback::Overtaken => return Ok(()),
            Setback::Transport if core.proxy.is_restarting(tried.receiver) => return self.pause().await,
            Setback::Transport => Verdict::Unreachable,
            Setback::Verdict(verdict) => verdict,
        };
        let refuse = |code, reason, detail| Err(Refusal::new(code, reason, detail));
        match verdict {
            Verdict::Rejected(rejection) => self.after_rejection(core, rejection, &tried.execution, repairing).await,
            Verdict::Stopping => {
                core.proxy.expect_restart(tried.receiver, core.proxy.settings.hold);
                self.pause().await
            }
            Verdict::Unreachable | Verdict::Unverified(_) if self.route().running() != Some(tried) => Ok(()),
            Verdict::Unreachable if self.tries.may_reconnect() => {
                let newer = self.hold_while(core, |route| route.running() == Some(tried));
                timeout(RECONNECT_WAIT, newer).await.unwrap_or(Ok(()))
            }
            Verdict::Unreachable => refuse(Code::Unavailable, "unreachable", "the sandbox cannot be reached"),
            Verdict::Unverified(why) => refuse(
                Code::EndpointUnverified,
                why.as_str(),
                "the worker could not verify that it reaches this sandbox",
            ),
            Verdict::OverLimit => refuse(
                Code::OverLimit,
                "worker",
                "the sandbox has too many connections or bytes waiting at its worker (--max-tunnels, --sandbox-memory)",
            ),
            Verdict::Admitted(GuestAnswer::PortClosed) => {
                refuse(Code::PortClosed, "port_closed", "nothing listens on this port in the sandbox yet")
            }
            Verdict::Admitted(GuestAnswer::NoSuchPark) => {
                refuse(Code::OutcomeUnknown, NO_MATCH, "the sandbox was restarted")
            }
            Verdict::Admitted(_) => refuse(Code::Unavailable, "guest", "the sandbox cannot take another connection"),
        }
    }

    async fn after_rejection(
        &mut self,
        core: &Core,
        rejection: Rejection,
        rejected: &Execution,
        repairing: &mut bool,
    ) -> Result<(), Refusal> {
        let next = match self.entry.is_pinned() {
            true => Next::GiveUp,
            false => self.tries.after_rejection(rejection, rejected, &self.route()),
        };
        *repairing |= next == Next::Repair;
        match (next, rejection) {
            (Next::Follow | Next::Repair, _) => self.outwait(core, rejected).await,
            (Next::Rekey, _) => {
                self.entry.resolve(Want::Repair).await.then_some(()).ok_or_else(Refusal::control_unreachable)
            }
            (Next::GiveUp, Rejection::Deny(reason)) => {
                Err(Refusal::new(Code::RouteDenied, reason.as_str(), "the sandbox's gateway refused the request"))
            }
            (Next::GiveUp, _) if self.entry.is_pinned() => Err(Refusal::rejected(rejection)),
            (Next::GiveUp, _) => Err(Refusal::unavailable(rejection.reason(), "the sandbox's route is still changing")),
        }
    }

    /// Holds until the route no longer sends requests to `execution`.
    pub async fn outwait(&mut self, core: &Core, execution: &Execution) -> Result<(), Refusal> {
        self.hold_while(core, |route| route.running().is_some_and(|placed| placed.execution == *execution)).await
    }

    async fn hold_while(&mut self, core: &Core, must_wait: impl Fn(&Route) -> bool) -> Result<(), Refusal> {
        let (entry, is_request) = (self.entry.clone(), self.is_request());
        let mut changes = entry.sandbox.changes();
        let mut held = None;
        self.reissues = 0;
        loop {
            let route = self.route();
            if !must_wait(&route) {
                return Ok(());
            }
            entry.sustain(&core.proxy.node.trust()).map_err(|lapse| match lapse {
                Lapse::Rejected(rejection) => Refusal::rejected(rejection),
                Lapse::Unrenewed => Refusal::control_unreachable(),
            })?;
            let waiting = match self.traveller {
                Traveller::Request { navigation } => route.waiting(navigation, now()),
                // An open connection must not wake the sandbox that was just paused under it.
                Traveller::Parked(_) | Traveller::Returning if route.state == State::Stopped => Waiting::Refuse,
                Traveller::Parked(_) | Traveller::Returning => Waiting::Hold,
            };
            if waiting == Waiting::Refuse {
                // The feed may be behind, so control has the last word.
                if std::mem::replace(&mut self.checked_route, true) {
                    return Err(Refusal::unavailable(route.state.as_str(), "the sandbox is not running"));
                }
                entry.resolve(Want::Repair).await;
                continue;
            }
            let too_many =
                || Refusal::new(Code::OverLimit, "max_held", "too many requests are waiting for the sandbox");
            let (held, _) = match &mut held {
                Some(held) => held,
                None => {
                    let place = Held::new(&core.proxy, &entry.sandbox, is_request).ok_or_else(too_many)?;
                    held.insert((place, is_request.then(|| HOT.hold.start_timer())))
                }
            };
            let until = match waiting {
                Waiting::Hold if is_request && route.state == State::Paused => route.hold_until,
                _ => self.deadline.max(route.hold_until),
            };
            if waiting == Waiting::HoldAndWake {
                held.wake();
            }
            timeout(until.since(now()), changes.changed()).await.map_err(|_| hold_ran_out())?.ok();
        }
    }

    async fn pause(&self) -> Result<(), Refusal> {
        sleep(PAUSE).await;
        if now() < self.deadline.max(self.route().hold_until) { Ok(()) } else { Err(hold_ran_out()) }
    }

    fn is_request(&self) -> bool {
        matches!(self.traveller, Traveller::Request { .. })
    }

    fn route(&self) -> Arc<Route> {
        self.entry.sandbox.route().clone().expect("a grant is stored after its route")
    }
}

/// The reason when the guest holds no such parked stream.
pub const NO_MATCH: &str = "no_match";

fn hold_ran_out() -> Refusal {
    Refusal::unavailable("hold", "the sandbox did not come back in time")
}
