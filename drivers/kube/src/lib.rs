//! The Kubernetes controller. It registers a labelled pod that is ready, drains one that is being deleted, and retires
//! one that is gone. It uses only control's public API, and keeps no state.
//!
//! Start at `reconcile`, which brings one sandbox into line with its pods.

mod pod;
mod reconcile;

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::stream::{self, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};
use hatchway_api::peer::NamespaceTenant;
use hatchway_client::Client;
use hatchway_node::listen::{self, Listening};
use hatchway_node::{files, limited, telemetry};
use hatchway_policy::SandboxId;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::{self, Store};
use kube::runtime::watcher::{self, Event};
use tokio::time::{interval, sleep};

use crate::reconcile::Controller;

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// For whatever changed in control, or went while no controller ran.
const RESYNC_EVERY: Duration = Duration::from_secs(60);
const MOST_AT_ONCE: usize = 64;

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// Control's URL, or those of its replicas with commas between them
    #[arg(long, value_name = "URL")]
    pub control: String,
    /// Control's ca.pem
    #[arg(long, value_name = "FILE")]
    pub control_ca_file: PathBuf,
    /// A file that holds an orchestrator's API key
    #[arg(long, value_name = "FILE")]
    pub api_key_file: PathBuf,
    /// Watch this namespace, whose pods are this tenant's sandboxes
    #[arg(long = "namespace", value_name = "NAMESPACE=TENANT", value_delimiter = ',', required = true)]
    pub namespaces: Vec<NamespaceTenant>,
    /// The owner that it gives executions
    #[arg(long, default_value = "hatchway-kube")]
    pub name: String,
    /// Where /metrics, /healthz and /readyz are served
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    pub metrics: SocketAddr,
}

/// One namespace, as it was last seen.
struct Watched {
    mapped: NamespaceTenant,
    api: Api<Pod>,
    pods: Store<Pod>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Work {
    Sandbox(SandboxId),
    /// The receivers of pods that are gone.
    Forget,
}

/// Runs until it is told to stop.
pub async fn run(settings: Settings) -> Result<()> {
    let stop = listen::told_to_stop()?;
    let mut listening = Listening::default();
    let readiness = telemetry::serve(listening.bind(settings.metrics, "metrics")?)?;
    let (ca, key) = (files::read_text(&settings.control_ca_file)?, files::read_secret(&settings.api_key_file)?);
    let control = Client::new(&settings.control, Some(&ca), &key)?;
    let kubernetes = kube::Client::try_default().await.context("cannot find Kubernetes; set KUBECONFIG")?;

    let (mut watched, mut streams) = (Vec::new(), Vec::new());
    for mapped in settings.namespaces {
        let (api, (pods, writer)) = (Api::<Pod>::namespaced(kubernetes.clone(), &mapped.namespace), reflector::store());
        // A role that does not suffice is said at once, where the watch would only try again.
        let first = kube::api::ListParams::default().limit(1);
        api.list_metadata(&first).await.with_context(|| format!("cannot list the pods in {}", mapped.namespace))?;
        let events = watcher::watcher(api.clone(), watcher::Config::default().labels(pod::SANDBOX)).default_backoff();
        streams.push(events.reflect(writer).boxed());
        watched.push(Watched { mapped, api, pods });
    }
    let controller = Controller { control, watched, owner: settings.name, index: Default::default() };
    let ready = async {
        controller.listed().await;
        readiness.set(true);
        listening.announce();
        stop.await;
    };
    tokio::select! { () = follow(&controller, stream::select_all(streams)) => {} () = ready => {} }
    Ok(())
}

/// Each sandbox is worked on by one step at a time, and again if anything changed meanwhile.
async fn follow(controller: &Controller, mut events: impl stream::Stream<Item = watcher::Result<Event<Pod>>> + Unpin) {
    let (mut wanted, mut busy, mut steps) = (HashSet::new(), HashSet::new(), FuturesUnordered::new());
    let (mut departed, mut resync) = (HashMap::<SandboxId, Vec<Pod>>::new(), interval(RESYNC_EVERY));
    loop {
        let mut is_all_wanted = false;
        tokio::select! {
            Some(event) = events.next() => match event {
                Ok(Event::Apply(pod)) => wanted.extend(controller.note(&pod).map(Work::Sandbox)),
                Ok(Event::Delete(pod)) => {
                    wanted.extend(pod::sandbox(&pod).map(Work::Sandbox).into_iter().chain([Work::Forget]));
                    pod::sandbox(&pod).into_iter().for_each(|id| departed.entry(id).or_default().push(pod.clone()));
                }
                Ok(Event::InitDone) => is_all_wanted = true,
                Ok(Event::Init | Event::InitApply(_)) => {}
                Err(error) => limited!(warn, %error, "cannot watch pods"),
            },
            Some((work, gone, failed)) = steps.next() => {
                busy.remove(&work);
                if failed {
                    if let Work::Sandbox(id) = &work {
                        departed.entry(id.clone()).or_default().extend::<Vec<Pod>>(gone);
                    }
                    wanted.insert(work);
                }
            }
            _ = resync.tick() => is_all_wanted = true,
        }
        if is_all_wanted {
            controller.index.take();
            let pods = controller.watched.iter().flat_map(|namespace| namespace.pods.state());
            wanted.extend(pods.filter_map(|pod| controller.note(&pod)).map(Work::Sandbox).chain([Work::Forget]));
        }
        let room = MOST_AT_ONCE - busy.len();
        for work in wanted.extract_if(|work| !busy.contains(work)).take(room).collect::<Vec<_>>() {
            busy.insert(work.clone());
            let gone = if let Work::Sandbox(id) = &work { departed.remove(id).unwrap_or_default() } else { Vec::new() };
            steps.push(step(controller, work, gone).boxed_local());
        }
    }
}

/// Gives its arguments back, and whether it must be tried again.
async fn step(controller: &Controller, work: Work, gone: Vec<Pod>) -> (Work, Vec<Pod>, bool) {
    controller.listed().await;
    let (done, sandbox) = match &work {
        Work::Sandbox(id) => (controller.reconcile(id, &gone).await, id.as_str()),
        Work::Forget => (controller.forget().await, ""),
    };
    if let Err(error) = &done {
        limited!(warn, sandbox, error = format!("{error:#}"), "cannot follow a pod; trying again");
        sleep(RETRY_AFTER).await;
    }
    (work, gone, done.is_err())
}
