//! Brings control into line with the pods as they are now.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use anyhow::Result;
use hatchway_api::Code;
use hatchway_api::execution::{ExecutionUpdate, Rest};
use hatchway_api::peer::ReceiverRole;
use hatchway_api::sandbox::{NewSandbox, Sandbox};
use hatchway_client::Client;
use hatchway_node::limited;
use hatchway_policy::route::State;
use hatchway_policy::{SandboxId, Substrate};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;

use crate::{Watched, pod};

pub struct Controller {
    pub control: Client,
    pub watched: Vec<Watched>,
    pub owner: String,
    /// Where each sandbox's pods are. It may also name some that have gone, or been given another label.
    pub index: RefCell<HashMap<SandboxId, HashSet<ObjectRef<Pod>>>>,
}

impl Controller {
    /// Nothing may be decided from a namespace that has not been listed.
    pub async fn listed(&self) {
        for namespace in &self.watched {
            _ = namespace.pods.wait_until_ready().await;
        }
    }

    /// Notes a pod in the index, and gives its sandbox.
    pub fn note(&self, pod: &Pod) -> Option<SandboxId> {
        let id = pod::sandbox(pod)?;
        self.index.borrow_mut().entry(id.clone()).or_default().insert(ObjectRef::from_obj(pod));
        Some(id)
    }

    /// Of a sandbox's pods, the newest that is ready serves. `gone` are those that have just been deleted.
    pub async fn reconcile(&self, id: &SandboxId, gone: &[Pod]) -> Result<()> {
        let names = self.index.borrow().get(id).cloned().unwrap_or_default();
        let pods = names
            .iter()
            .filter_map(|name| self.watched.iter().find_map(|it| Some((it.pods.get(name)?, &it.mapped.tenant))));
        let mut pods: Vec<_> = pods.filter(|(pod, _)| pod::sandbox(pod).as_ref() == Some(id)).collect();
        pods.sort_by_key(|(pod, _)| (pod.creation_timestamp(), pod.name_any()));
        let sandbox = match (self.control.sandbox(id).await, pods.iter().find(|(pod, _)| pod::is_ready(pod))) {
            (Err(error), Some((_, tenant))) if error.code() == Some(Code::NotFound) => {
                let new = NewSandbox { id: Some(id.clone()), tenant: Some((*tenant).clone()), ..NewSandbox::default() };
                self.control.create_sandbox(&new).await?
            }
            (Err(error), None) if error.code() == Some(Code::NotFound) => return Ok(()),
            (found, _) => found?,
        };
        for (foreign, _) in pods.extract_if(.., |(_, tenant)| **tenant != sandbox.tenant) {
            limited!(warn, sandbox = %id, pod = foreign.name_any(), "passed over a pod that names another tenant's sandbox");
        }

        let placed = sandbox.execution.as_ref().map(|execution| &execution.substrate);
        let is_current = |pod: &Pod| {
            pod::uid(pod).map(|pod_uid| Substrate::Kubernetes { pod_uid }).as_ref().is_some_and(|it| Some(it) == placed)
        };
        let current = pods.iter().map(|(pod, _)| &**pod).find(|pod| is_current(pod));
        // One that fails its probe for a moment is not given up for an older one.
        let stays =
            |pod: &Pod| pod::is_ready(pod) || (is_current(pod) && !pod::is_leaving(pod) && !pod::has_ended(pod));
        match (pods.iter().map(|(pod, _)| &**pod).rfind(|pod| stays(pod)), current) {
            // If it is draining, someone is taking a snapshot, and a successor is on its way.
            (Some(wanted), _) if is_current(wanted) && (sandbox.state == State::Draining || !pod::is_ready(wanted)) => {
            }
            (Some(wanted), _) if is_current(wanted) => self.tend(&sandbox, wanted).await?,
            (Some(wanted), _) => self.register(&sandbox, wanted).await?,
            (None, Some(leaving)) if !pod::has_ended(leaving) && sandbox.state == State::Running => {
                self.control.drain(id, sandbox.generation, None).await?;
            }
            (None, Some(leaving)) if !pod::has_ended(leaving) => {}
            (None, ended) if ended.is_some() || gone.iter().any(is_current) => {
                self.control.retire(id, sandbox.generation, Rest::Paused).await?;
            }
            (None, _) => {}
        }
        Ok(())
    }

    async fn register(&self, sandbox: &Sandbox, pod: &Pod) -> Result<()> {
        let registration = pod::registration(pod, sandbox.generation, &self.owner)?;
        let execution = self.control.register(&sandbox.id, &registration).await?.execution;
        tracing::info!(sandbox = %sandbox.id, generation = execution.generation, pod = pod.name_any(), "registered a pod");
        if pod::attempt(pod) > execution.attempt {
            let update = ExecutionUpdate { attempt: Some(pod::attempt(pod)), ..ExecutionUpdate::default() };
            self.control.update_execution(&sandbox.id, execution.generation, &update).await?;
        }
        Ok(())
    }

    /// Takes it over from another controller, and follows its containers' restarts.
    async fn tend(&self, sandbox: &Sandbox, pod: &Pod) -> Result<()> {
        let attempt = Some(pod::attempt(pod))
            .filter(|attempt| sandbox.execution.as_ref().is_some_and(|it| *attempt > it.attempt));
        if attempt.is_none() && sandbox.owner.as_ref() == Some(&self.owner) {
            return Ok(());
        }
        let update = ExecutionUpdate { owner: Some(self.owner.clone()), attempt, bridge_socket: None };
        match self.control.update_execution(&sandbox.id, sandbox.generation, &update).await {
            // It was the VMM that was started again.
            Err(error) if error.code() == Some(Code::EndpointUnverified) => self.register(sandbox, pod).await,
            updated => Ok(updated.map(drop)?),
        }
    }

    /// Revokes the netgtw of each pod that is gone, which also retires whatever is still placed on it.
    pub async fn forget(&self) -> Result<()> {
        for receiver in self.control.receivers().await?.into_iter().filter(|it| it.role == ReceiverRole::Netgtw) {
            let Some(joined) = receiver.pod else { continue };
            let Some(namespace) = self.watched.iter().find(|it| it.mapped.namespace == joined.namespace) else {
                continue;
            };
            let seen = namespace.pods.get(&ObjectRef::new(&joined.name).within(&joined.namespace));
            if seen.is_some_and(|pod| pod::uid(&pod).as_ref() == Some(&joined.uid)) {
                continue;
            }
            // It may be too new to have been seen, or have no label yet.
            if namespace.api.get_opt(&joined.name).await?.and_then(|pod| pod::uid(&pod)) != Some(joined.uid) {
                self.control.revoke_receiver(&receiver.name).await?;
            }
        }
        Ok(())
    }
}
