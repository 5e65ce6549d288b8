//! Stands in for an orchestrator. Freezing a sandbox's processes stands in for a snapshot: their memory survives.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;
use hatchway_api::Code;
use hatchway_api::execution::{ExecutionUpdate, Registration, Rest};
use hatchway_api::sandbox::Sandbox;
use hatchway_api::secret::random_hex;
use hatchway_api::webhook::Ask;
use hatchway_client::Client;
use hatchway_policy::route::State;
use hatchway_policy::{Name, SandboxId, Substrate};
use parking_lot::Mutex;

use crate::parts::{Part, start_netgtw};
use crate::processes::{Process, Processes};
use crate::sandbox::{Bridge, Guest};
use crate::{Netgtw, Network, tree};

const WORKERS: [&str; 2] = ["worker-1", "worker-2"];
const OWN_WORKER_PREFIX: &str = "netgtw-";
const OWNER: &str = "hatchway-up";
/// For a command whose ports are not known, and which may never listen.
const GLANCE: Duration = Duration::from_secs(1);

pub struct Driver {
    processes: Arc<Processes>,
    client: Client,
    control: String,
    netgtw: Netgtw,
    network: Network,
    /// Each is locked for the whole of an operation.
    sandboxes: Mutex<HashMap<SandboxId, Arc<tokio::sync::Mutex<Option<Local>>>>>,
}

struct Local {
    guest: Guest,
    /// Absent while it is paused.
    placed: Option<Placed>,
}

struct Placed {
    bridge: Bridge,
    worker: Name,
    own_netgtw: Option<Part>,
}

impl Driver {
    /// Sandboxes from an earlier run have lost their processes, and are left stopped.
    pub async fn start(
        processes: Arc<Processes>,
        client: Client,
        control: String,
        netgtw: Netgtw,
        network: Network,
    ) -> Result<Arc<Self>> {
        if netgtw == Netgtw::PerHost {
            try_join_all(
                WORKERS.map(async |name| start_netgtw(&processes, &client, &control, &name.parse()?, None).await),
            )
            .await?;
        }
        let sandboxes = client.sandboxes().await?;
        let live = sandboxes.iter().filter(|sandbox| sandbox.state != State::Stopped);
        try_join_all(live.map(|sandbox| client.retire(&sandbox.id, sandbox.generation, Rest::Stopped))).await?;
        for receiver in client.receivers().await? {
            let unused = netgtw == Netgtw::PerSandbox && WORKERS.contains(&receiver.name.as_str());
            if unused || receiver.name.as_str().starts_with(OWN_WORKER_PREFIX) {
                client.revoke_receiver(&receiver.name).await?;
            }
        }
        Ok(Arc::new(Self { processes, client, control, netgtw, network, sandboxes: Mutex::default() }))
    }

    /// Returns the port that it listens on, if it does.
    pub async fn start_demo(self: &Arc<Self>, id: &SandboxId, port: Option<u16>) -> Result<Option<u16>> {
        let slot = self.slot(id);
        let mut slot = slot.lock().await;
        let sandbox = self.client.sandbox(id).await?;
        let local = slot.insert(self.boot(&sandbox).await?);
        self.place(local, &sandbox, None).await?;
        let listening = local.guest.await_listener(port.as_slice(), None).await;
        ensure!(tree::listening(local.guest.process.pid).is_some(), "the command exited before it listened on a port");
        Ok(port.or(listening))
    }

    /// Does what control asks. Asking twice does no harm.
    pub async fn carry_out(self: &Arc<Self>, ask: Ask, id: &SandboxId, worker: Option<Name>) -> Result<()> {
        let slot = self.slot(id);
        let mut slot = slot.lock().await;
        // As it is now, and not as it was when control asked.
        let sandbox = self.client.sandbox(id).await?;
        let running = sandbox.state == State::Running;
        match (ask, slot.as_mut()) {
            (Ask::Create | Ask::Wake, Some(_)) if running => Ok(()),
            (Ask::Create | Ask::Wake, Some(local)) => self.place(local, &sandbox, None).await,
            (Ask::Create | Ask::Wake | Ask::Restart, _) => self.restart(&mut slot, &sandbox).await,
            (Ask::Pause, Some(local)) => self.pause(local, &sandbox).await,
            (Ask::Move, Some(local)) => self.relocate(local, &sandbox, worker).await,
            (Ask::Pause | Ask::Move, None) => {
                bail!("it is {}; start it with `hatchway sandbox resume {id}`", sandbox.state)
            }
            (Ask::Delete, _) => {
                self.client.retire(id, sandbox.generation, Rest::Stopped).await?;
                self.destroy(slot.take()).await;
                _ = std::fs::remove_dir_all(self.processes.directory.sandbox(id));
                Ok(())
            }
        }
    }

    fn slot(&self, id: &SandboxId) -> Arc<tokio::sync::Mutex<Option<Local>>> {
        let mut sandboxes = self.sandboxes.lock();
        sandboxes.retain(|_, slot| Arc::strong_count(slot) > 1 || slot.try_lock().is_ok_and(|local| local.is_some()));
        sandboxes.entry(id.clone()).or_default().clone()
    }

    async fn boot(self: &Arc<Self>, sandbox: &Sandbox) -> Result<Local> {
        let guest = Guest::start(&self.processes, sandbox, self.network).await?;
        self.watch(&sandbox.id, &guest.process);
        Ok(Local { guest, placed: None })
    }

    async fn restart(self: &Arc<Self>, slot: &mut Option<Local>, sandbox: &Sandbox) -> Result<()> {
        let mut ports: Vec<_> = sandbox.ports.ports().collect();
        if let Some(before) = slot {
            ports = tree::listening(before.guest.process.pid).filter(|open| !open.is_empty()).unwrap_or(ports);
            // As paused, so that requests are held meanwhile.
            self.client.retire(&sandbox.id, sandbox.generation, Rest::Paused).await?;
        }
        self.destroy(slot.take()).await;
        let starting = async {
            let local = slot.insert(self.boot(sandbox).await?);
            local.guest.await_listener(&ports, ports.is_empty().then_some(GLANCE)).await;
            self.place(local, sandbox, None).await
        };
        let started = starting.await;
        if started.is_err() {
            self.destroy(slot.take()).await;
            self.client.retire(&sandbox.id, sandbox.generation, Rest::Stopped).await?;
        }
        started
    }

    async fn pause(&self, local: &mut Local, sandbox: &Sandbox) -> Result<()> {
        self.snapshot(local, sandbox).await?;
        self.client.retire(&sandbox.id, sandbox.generation, Rest::Paused).await?;
        self.vacate(local.placed.take()).await;
        Ok(())
    }

    async fn snapshot(&self, local: &Local, sandbox: &Sandbox) -> Result<()> {
        if sandbox.execution.is_some() {
            self.client.drain(&sandbox.id, sandbox.generation, None).await?;
        }
        tree::freeze(local.guest.process.pid);
        Ok(())
    }

    async fn relocate(self: &Arc<Self>, local: &mut Local, sandbox: &Sandbox, to: Option<Name>) -> Result<()> {
        if let Some(name) = &to {
            ensure!(self.client.receivers().await?.iter().any(|it| it.name == *name), "there is no worker {name}");
        }
        self.snapshot(local, sandbox).await?;
        let moved = self.place(local, sandbox, to).await;
        if moved.is_err() {
            // The way to abort a move is to register it again where it was.
            let was =
                local.placed.as_ref().filter(|placed| placed.own_netgtw.is_none()).map(|placed| placed.worker.clone());
            self.place(local, sandbox, was).await?;
        }
        moved
    }

    /// Thaws it and registers it as a new execution, on another worker than its last unless one is named.
    async fn place(self: &Arc<Self>, local: &mut Local, sandbox: &Sandbox, worker: Option<Name>) -> Result<()> {
        let id = &sandbox.id;
        let (worker, own_netgtw) = match (worker, self.netgtw) {
            (Some(worker), _) => (worker, None),
            (None, Netgtw::PerHost) => {
                let on_first = local.placed.as_ref().is_some_and(|placed| placed.worker.as_str() == WORKERS[0]);
                (WORKERS[usize::from(on_first)].parse()?, None)
            }
            (None, Netgtw::PerSandbox) => {
                let name = format!("{OWN_WORKER_PREFIX}{}", random_hex(6)).parse()?;
                let part = start_netgtw(&self.processes, &self.client, &self.control, &name, Some(id)).await?;
                (name, Some(part))
            }
        };
        let placed =
            Placed { bridge: Bridge::start(&self.processes, id, &local.guest, None).await?, worker, own_netgtw };
        self.watch(id, &placed.bridge.process);
        tree::thaw(local.guest.process.pid);
        let registration = Registration {
            replaces: sandbox.generation,
            worker: placed.worker.clone(),
            substrate: Substrate::Process,
            activation: placed.bridge.activation.clone(),
            endpoint: placed.bridge.endpoint.clone(),
            owner: Some(OWNER.into()),
            forked_from: None,
        };
        let registered = self.client.register(id, &registration).await;
        self.vacate(if registered.is_ok() { local.placed.replace(placed) } else { Some(placed) }).await;
        Ok(registered.map(drop)?)
    }

    async fn vacate(&self, placed: Option<Placed>) {
        let Some(Placed { bridge, worker, own_netgtw }) = placed else { return };
        bridge.stop().await;
        if let Some(netgtw) = own_netgtw {
            netgtw.stop().await;
            _ = self.client.revoke_receiver(&worker).await;
            _ = std::fs::remove_dir_all(self.processes.directory.run(worker.as_str()));
            _ = std::fs::remove_file(self.processes.directory.run(&format!("{worker}.join")));
        }
    }

    async fn destroy(&self, local: Option<Local>) {
        if let Some(local) = local {
            local.guest.process.stop().await;
            self.vacate(local.placed).await;
        }
    }

    /// Mends the sandbox if `process` dies while it is still part of it.
    fn watch(self: &Arc<Self>, id: &SandboxId, process: &Process) {
        let (driver, id, process) = (self.clone(), id.clone(), process.clone());
        tokio::spawn(self.processes.stopping.clone().run_until_cancelled_owned(async move {
            process.exited().await;
            while let Err(error) = Box::pin(driver.mend(&id, process.pid)).await {
                eprintln!("hatchway: cannot mend {id}: {error:#}");
                let refusal = error.downcast_ref::<hatchway_client::Error>().map(hatchway_client::Error::code);
                if !matches!(refusal, Some(None | Some(Code::Unavailable))) {
                    return;
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }));
    }

    async fn mend(self: &Arc<Self>, id: &SandboxId, dead: i32) -> Result<()> {
        let slot = self.slot(id);
        let mut slot = slot.lock().await;
        let Some(local) = slot.as_mut() else { return Ok(()) };
        if local.guest.process.pid == dead {
            eprintln!("hatchway: the guest of {id} has exited; starting the sandbox again");
            return self.restart(&mut slot, &self.client.sandbox(id).await?).await;
        }
        // A bridge also exits with its guest, which is mended as a whole.
        let guest_lives = tree::members(local.guest.process.pid).contains(&local.guest.process.pid);
        let Some(placed) = local.placed.as_mut().filter(|placed| placed.bridge.process.pid == dead && guest_lives)
        else {
            return Ok(());
        };
        eprintln!("hatchway: the bridge of {id} has exited; starting it again");
        let execution = self.client.sandbox(id).await?.execution.context("it has no execution")?;
        placed.bridge =
            Bridge::start(&self.processes, id, &local.guest, Some(placed.bridge.activation.clone())).await?;
        self.watch(id, &placed.bridge.process);
        let update = ExecutionUpdate { attempt: Some(execution.attempt + 1), ..ExecutionUpdate::default() };
        Ok(self.client.update_execution(id, execution.generation, &update).await.map(drop)?)
    }
}
