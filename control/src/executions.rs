//! The orchestrator's calls, each of which writes a change and then waits for a worker to acknowledge it.

use std::time::Duration;

use hatchway_api::event::EventKind;
use hatchway_api::execution::{Drained, ExecutionUpdate, Registered, Registration, Rest, Retired};
use hatchway_api::internal::Acknowledgement;
use hatchway_api::peer::{Peer, Pod, ReceiverRole};
use hatchway_api::{Code, now};
use hatchway_policy::record::{DrainTimes, RecordState};
use hatchway_policy::route::{Placement, State};
use hatchway_policy::{Execution, Name, SandboxId, Substrate};

use crate::Control;
use crate::auth::Caller;
use crate::failure::{Outcome, bad_request, conflict, fail, not_found};
use crate::lifecycle::{Launch, SandboxRow};
use crate::store::Db;

/// How long a registration waits for its worker, and keeps rivals out.
const INSTALL_WAIT: Duration = Duration::from_secs(10);
/// For a worker to say how a drain went, once its deadline has passed.
const DRAIN_MARGIN: Duration = Duration::from_secs(2);
/// An unreachable worker delays nothing for more than a second.
pub const CONFIRM_WAIT: Duration = Duration::from_millis(900);
const LONGEST_HOLD: Duration = Duration::from_secs(3600);

impl Control {
    pub async fn register(&self, caller: &Caller, id: &SandboxId, registration: Registration) -> Outcome<Registered> {
        check_path("bridge_socket", &registration.endpoint.bridge_socket)?;
        check_path("vmm_executable", &registration.endpoint.vmm_executable)?;
        check_owner(&registration.owner)?;
        let replaces = registration.replaces;
        let mut tx = self.store.write().await?;
        let mut row = caller.sandbox(&mut tx, id).await?;
        let repeat = row.current.iter().chain(&row.pending).find(|launch| launch.registration == registration);
        let execution = match repeat {
            Some(launch) => launch.execution().clone(),
            None => {
                if replaces != row.generation {
                    return Err(conflict(format!("{id} is at generation {}, and not {replaces}", row.generation)));
                }
                if row.pending.as_ref().is_some_and(|rival| rival.generation() != replaces && is_fresh(rival)) {
                    return Err(conflict(format!("another registration is replacing generation {replaces} of {id}")));
                }
                if let Some(source) = &registration.forked_from
                    && tx.sandbox(source).await?.is_none_or(|source| source.identity.tenant != row.identity.tenant)
                {
                    return Err(bad_request(format!("forked_from: this tenant has no sandbox {source}")));
                }
                row.issued = row.issued.max(tx.rules().await?.restored_at) + 1;
                let launch = self.launch(&mut tx, &row, registration).await?;
                let execution = launch.execution().clone();
                row.propose(&mut tx, launch).await?;
                execution
            }
        };
        tx.commit().await?;
        self.installed(&execution).await?;
        Ok(Registered { execution, predecessor_confirmed: self.confirmed(id, replaces).await? })
    }

    async fn launch(&self, db: &mut Db, row: &SandboxRow, registration: Registration) -> Outcome<Launch> {
        let execution = Execution {
            sandbox: row.identity.clone(),
            generation: row.issued,
            worker: registration.worker.clone(),
            substrate: registration.substrate.clone(),
            activation: registration.activation.clone(),
            attempt: 1,
        };
        let (address, receiver, pod) = locate(db, &execution.worker).await?;
        if let Some(pod) = pod {
            if execution.substrate != (Substrate::Kubernetes { pod_uid: pod.uid.clone() }) {
                return Err(bad_request(format!(
                    "worker: {} is in another pod than the substrate names",
                    execution.worker
                )));
            }
            if self.pods.tenant_of(&pod) != Some(&row.identity.tenant) {
                return Err(bad_request(format!("worker: {} is in another tenant's namespace", execution.worker)));
            }
        }
        Ok(Launch {
            placement: Placement { execution, address, receiver },
            endpoint: registration.endpoint.clone(),
            owner: registration.owner.clone(),
            registration,
            drain: self.drain_times(self.settings.hold),
            since: now(),
            acknowledged: 0,
            drained: None,
        })
    }

    /// Waits for the worker's word on a pending execution or attempt.
    async fn installed(&self, execution: &Execution) -> Outcome<()> {
        let Execution { sandbox, worker, .. } = execution;
        let age = execution.age();
        let settled = self.wait_on(&sandbox.id, INSTALL_WAIT, |row| match (&row.pending, &row.refused) {
            (Some(pending), _) if pending.execution().age() == age => None,
            _ if row
                .current
                .as_ref()
                .is_some_and(|current| current.generation() == age.0 && current.execution().age() >= age) =>
            {
                Some(Ok(()))
            }
            (_, Some((refused, why))) if *refused == age => {
                Some(Err(fail(Code::EndpointUnverified, format!("the worker {worker} refused it: {why}"))))
            }
            _ => Some(Err(conflict("it was replaced or retired before its worker acknowledged it"))),
        });
        let silent =
            || format!("the worker {worker} has not acknowledged it; repeat this call, or register it elsewhere");
        settled.await?.unwrap_or_else(|| Err(fail(Code::Unavailable, silent())))
    }

    /// Whether the worker of a retired execution has acknowledged that, or does so within a second.
    pub async fn confirmed(&self, id: &SandboxId, generation: u64) -> Outcome<bool> {
        let gone = |mut db: Db| async move { Ok((!db.has_record(id, generation).await?).then_some(())) };
        Ok(self.store.wait_for([id.as_str(); 2], CONFIRM_WAIT, gone).await?.is_some())
    }

    pub async fn wait_on<T>(
        &self,
        id: &SandboxId,
        limit: Duration,
        look: impl Fn(SandboxRow) -> Option<T>,
    ) -> Outcome<Option<T>> {
        let look = &look;
        let look = |mut db: Db| async move { Ok(db.sandbox(id).await?.and_then(look)) };
        Ok(self.store.wait_for([id.as_str(); 2], limit, look).await?)
    }

    fn drain_times(&self, hold: Duration) -> DrainTimes {
        DrainTimes { grace: self.settings.drain_grace, deadline: self.settings.drain_deadline, hold }
    }

    /// A repeat lengthens the hold.
    pub async fn drain(
        &self,
        caller: &Caller,
        id: &SandboxId,
        generation: u64,
        hold: Option<Duration>,
    ) -> Outcome<Drained> {
        let hold = hold.unwrap_or(self.settings.hold);
        if hold > LONGEST_HOLD {
            return Err(bad_request("hold: an hour is the longest"));
        }
        let mut tx = self.store.write().await?;
        let mut row = caller.sandbox(&mut tx, id).await?;
        current(&mut row, generation)?.drain = self.drain_times(hold);
        row.hold_until = row.hold_until.max(now() + hold);
        if row.state == State::Running {
            row.state = State::Draining;
            row.pending.take_if(|attempt| attempt.generation() == generation);
            row.publish_records(&mut tx).await?;
            tx.note(caller.name(), row.happening(EventKind::Draining).generation(generation)).await?;
        }
        row.reroute(&mut tx).await?;
        tx.commit().await?;

        let drained = self.wait_on(id, self.settings.drain_deadline + DRAIN_MARGIN, |mut row| {
            current(&mut row, generation).map_or(Some(Drained::default()), |launch| launch.drained)
        });
        Ok(drained.await?.unwrap_or_default())
    }

    pub async fn retire(&self, caller: &Caller, id: &SandboxId, generation: u64, rest: Rest) -> Outcome<Retired> {
        let mut tx = self.store.write().await?;
        let mut row = caller.sandbox(&mut tx, id).await?;
        if generation == row.generation {
            let state = if rest == Rest::Paused { State::Paused } else { State::Stopped };
            row.retire(&mut tx, caller.name(), state).await?;
        } else if row.pending.as_ref().is_some_and(|pending| pending.generation() == generation) {
            row.withdraw(&mut tx).await?;
            tx.put_sandbox(&row).await?;
        } else if generation > row.issued {
            return Err(not_found(format_args!("generation {generation} of {id}")));
        }
        tx.commit().await?;
        Ok(Retired { confirmed: self.confirmed(id, generation).await? })
    }

    pub async fn update_execution(
        &self,
        caller: &Caller,
        id: &SandboxId,
        generation: u64,
        update: ExecutionUpdate,
    ) -> Outcome<Execution> {
        check_owner(&update.owner)?;
        let mut tx = self.store.write().await?;
        let mut row = caller.sandbox(&mut tx, id).await?;
        let launch = current(&mut row, generation)?;
        launch.owner = update.owner.or(launch.owner.take());
        let mut next = Launch { since: now(), ..launch.clone() };
        let attempt = next.execution().attempt;
        if let Some(socket) = update.bridge_socket {
            check_path("bridge_socket", &socket)?;
            next.endpoint.bridge_socket = socket;
        }
        next.placement.execution.attempt = update.attempt.unwrap_or(attempt);
        let execution = next.execution().clone();
        if execution.attempt > attempt {
            if row.state != State::Running || row.pending.as_ref().is_some_and(|p| p.generation() != generation) {
                return Err(conflict(format!("generation {generation} of {id} is being replaced")));
            }
            row.propose(&mut tx, next).await?;
        } else if execution.attempt < attempt || next.endpoint != launch.endpoint {
            return Err(conflict(format!("it is at attempt {attempt}; name a higher one")));
        } else {
            let owner = next.owner.unwrap_or_default();
            tx.note(caller.name(), row.happening(EventKind::Changed).generation(generation).about(owner)).await?;
            tx.put_sandbox(&row).await?;
        }
        tx.commit().await?;
        self.installed(&execution).await?;
        Ok(execution)
    }

    /// A worker's word counts only for the executions that are placed on it.
    pub async fn acknowledge(&self, worker: &Peer, ack: Acknowledgement) -> Outcome<()> {
        let mut tx = self.store.write().await?;
        if ack.state == RecordState::Retired {
            tx.confirm_retirement(&worker.name, &ack.sandbox, ack.generation, ack.serial).await?;
            return Ok(tx.commit().await?);
        }
        let Some(mut row) = tx.sandbox(&ack.sandbox).await? else { return Ok(()) };
        let is_meant =
            |launch: &Launch| launch.generation() == ack.generation && launch.execution().worker == worker.name;
        let pending =
            row.pending.clone().filter(|pending| is_meant(pending) && pending.execution().attempt == ack.attempt);
        match (pending.filter(|_| ack.state == RecordState::Active), ack.refused.clone()) {
            (Some(mut launch), None) => {
                (launch.placement.address, launch.placement.receiver, _) = locate(&mut tx, &worker.name).await?;
                row.promote(&mut tx, Launch { acknowledged: ack.serial, ..launch }).await?;
            }
            (Some(launch), Some(why)) => {
                let refusal = row.happening(EventKind::Refused).generation(ack.generation).about(why.reason);
                tx.note(worker.name.as_str(), refusal).await?;
                row.withdraw(&mut tx).await?;
                row.refused = Some((launch.execution().age(), why));
                tx.put_sandbox(&row).await?;
            }
            (None, _) => {
                let current = row.current.as_mut().filter(|current| is_meant(current));
                let Some(current) = current.filter(|current| ack.serial > current.acknowledged) else { return Ok(()) };
                (current.acknowledged, current.drained) = (ack.serial, current.drained.or(ack.drained));
                tx.put_sandbox(&row).await?;
            }
        }
        Ok(tx.commit().await?)
    }
}

/// A worker's address, the id in its certificate, and its pod.
async fn locate(db: &mut Db, name: &Name) -> Outcome<(String, u64, Option<Pod>)> {
    let worker = db.receiver(name).await?.filter(|receiver| receiver.peer.role == ReceiverRole::Netgtw);
    let worker = worker.ok_or_else(|| bad_request(format!("worker: no netgtw named {name} has joined")))?;
    let unseen = || fail(Code::Unavailable, format!("the worker {name} has joined, but has not connected yet"));
    Ok((worker.report.address.ok_or_else(unseen)?, worker.peer.id, worker.pod))
}

fn current(row: &mut SandboxRow, generation: u64) -> Outcome<&mut Launch> {
    let stale = || conflict(format!("generation {generation} of {} is not running", row.identity.id));
    row.current.as_mut().filter(|launch| launch.generation() == generation).ok_or_else(stale)
}

fn is_fresh(pending: &Launch) -> bool {
    now() < pending.since + INSTALL_WAIT
}

fn check_path(field: &str, path: &str) -> Outcome<()> {
    let good = path.starts_with('/') && path.len() < 4096 && !path.contains('\0');
    if good { Ok(()) } else { Err(bad_request(format!("{field}: give an absolute path"))) }
}

fn check_owner(owner: &Option<String>) -> Outcome<()> {
    match owner {
        Some(owner) if owner.len() > 256 => Err(bad_request("owner: 256 bytes is the longest")),
        _ => Ok(()),
    }
}
