//! What a pod says of the execution in it.

use anyhow::{Context, Result};
use hatchway_api::execution::Registration;
use hatchway_policy::record::Endpoint;
use hatchway_policy::{SandboxId, Substrate, Uid};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

/// The label.
pub const SANDBOX: &str = "hatchway/sandbox";
const VMM_EXECUTABLE: &str = "hatchway/vmm-executable";
const BRIDGE_SOCKET: &str = "hatchway/bridge-socket";
const FORKED_FROM: &str = "hatchway/forked-from";
const USUAL_BRIDGE_SOCKET: &str = "/run/hatchway/bridge.sock";

pub fn sandbox(pod: &Pod) -> Option<SandboxId> {
    pod.labels().get(SANDBOX)?.parse().ok()
}

pub fn uid(pod: &Pod) -> Option<Uid> {
    pod.metadata.uid.as_ref()?.parse().ok()
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    !is_leaving(pod) && !has_ended(pod) && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

pub fn is_leaving(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

pub fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

/// Any container that is started again may be the bridge.
pub fn attempt(pod: &Pod) -> u32 {
    let statuses =
        pod.status.iter().flat_map(|it| it.container_statuses.iter().chain(&it.init_container_statuses).flatten());
    1 + statuses.map(|container| container.restart_count.unsigned_abs()).sum::<u32>()
}

/// Its UID is its activation too.
pub fn registration(pod: &Pod, replaces: u64, owner: &str) -> Result<Registration> {
    let (annotation, pod_uid) = (|name| pod.annotations().get(name), uid(pod).context("the pod has no UID")?);
    let user = pod.spec.as_ref().and_then(|spec| spec.security_context.as_ref()?.run_as_user?.try_into().ok());
    let endpoint = Endpoint {
        bridge_socket: annotation(BRIDGE_SOCKET).map_or(USUAL_BRIDGE_SOCKET, String::as_str).into(),
        bridge_user: user.context("the pod has no securityContext.runAsUser")?,
        vmm_executable: annotation(VMM_EXECUTABLE)
            .with_context(|| format!("the pod has no annotation {VMM_EXECUTABLE}"))?
            .clone(),
    };
    Ok(Registration {
        replaces,
        worker: hatchway_api::peer::receiver_of(&pod_uid),
        activation: pod_uid.as_str().parse()?,
        substrate: Substrate::Kubernetes { pod_uid },
        endpoint,
        owner: Some(owner.into()),
        forked_from: annotation(FORKED_FROM).map(|id| id.parse()).transpose()?,
    })
}
