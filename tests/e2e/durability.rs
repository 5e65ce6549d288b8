//! A crash or a full disk at each write in turn: what was acknowledged must be on disk.

use std::path::PathBuf;
use std::time::Duration;

use hatchway_api::token::NewToken;
use hatchway_testkit::manual::Manual;
use hatchway_testkit::process::{Signal, signal};
use hatchway_testkit::{Programs, Up, found, soon, until};
use tempfile::TempDir;
use tokio::time::sleep;

use crate::programs;

struct Disk {
    up: Up,
    plan: PathBuf,
    _scratch: TempDir,
}

impl Disk {
    async fn start() -> Self {
        let (scratch, programs) = (TempDir::new().unwrap(), programs());
        let (plan, library) =
            (scratch.path().join("plan"), programs.hatchway.with_file_name("examples/libfaulty_disk.so"));
        let environment = vec![("LD_PRELOAD", library), ("DISK_PLAN", plan.clone())];
        Self { up: Up::start(Programs { environment, ..programs }, &[], &[]).await, plan, _scratch: scratch }
    }

    /// Runs `work` with a fault at the `nth` write of `part`, which is then killed and comes back with a good disk. Says
    /// too whether there were that many writes.
    async fn fail<T>(&self, part: &str, fault: &str, nth: u64, work: impl Future<Output = T>) -> (T, bool) {
        let (pid, count) = (self.up.part(part).pid, self.plan.with_extension("count"));
        std::fs::write(&count, "").unwrap();
        std::fs::write(&self.plan, format!("{fault} {nth} {}", self.up.path(&format!("up/{part}")).display())).unwrap();
        let was_hit = || count.metadata().unwrap().len() >= nth;
        let mut work = std::pin::pin!(soon("the work", work));
        let early = tokio::select! {
            done = &mut work => Some(done),
            // Time enough to acknowledge what it has not saved.
            () = async { until("the fault", async || was_hit()).await; sleep(Duration::from_millis(100)).await } => None,
        };
        signal(pid, Signal::SIGSTOP);
        _ = std::fs::remove_file(&self.plan);
        signal(pid, Signal::SIGKILL);
        let is_back = |it: &hatchway_local::ProcessInfo| it.name == part && it.pid != pid && it.metrics.is_some();
        until("it is back", async || self.up.processes().iter().any(is_back)).await;
        until("control answers", async || self.up.operator.policy().await.is_ok()).await;
        (if let Some(done) = early { done } else { work.await }, was_hit())
    }
}

async fn tokens_and_revocations(fault: &str) {
    let disk = Disk::start().await;
    let (operator, id) = (&disk.up.operator, "demo".parse().unwrap());
    let (mut made, mut revoked, mut refused) = (Vec::new(), Vec::new(), 0);
    for nth in 1.. {
        let doomed = operator.create_token(&id, &NewToken::default()).await.unwrap().about.id;
        let work =
            async { (operator.create_token(&id, &NewToken::default()).await, operator.revoke_token(&doomed).await) };
        let ((token, revocation), was_hit) = disk.fail("control", fault, nth, work).await;
        refused += usize::from(token.is_err() || revocation.is_err());
        made.extend(token.map(|token| token.about.id));
        revoked.extend(revocation.map(|()| doomed));
        let stored: Vec<_> = operator.tokens(&id).await.unwrap().into_iter().map(|token| token.id).collect();
        assert!(made.iter().all(|id| stored.contains(id)), "a token was lost at write {nth}");
        assert!(!revoked.iter().any(|id| stored.contains(id)), "a revocation was lost at write {nth}");
        if !was_hit {
            break;
        }
    }
    assert!(refused >= 10 && !revoked.is_empty(), "the fault came {refused} times");
}

#[tokio::test]
async fn control_keeps_each_token_and_revocation_that_it_acknowledged_whichever_write_it_is_killed_at() {
    tokens_and_revocations("kill").await;
}

#[tokio::test]
async fn control_acknowledges_no_token_or_revocation_that_a_full_disk_kept_out() {
    tokens_and_revocations("full").await;
}

async fn registrations(part: &str, fault: &str) {
    let disk = Disk::start().await;
    let (up, manual) = (&disk.up, Manual::create(&disk.up, "durable").await);
    let (app, launch) = (&manual.app, manual.launch(up, "worker-1").await);
    let on_disk = || {
        let record = std::fs::read(up.path("up/worker-1/records/durable.json")).unwrap();
        let record: serde_json::Value = serde_json::from_slice(&record).unwrap();
        record["data"]["slot"]["record"]["execution"]["generation"].as_u64().unwrap()
    };
    for nth in 1.. {
        let registration = launch.registration(up, app.show().await.generation, "worker-1");
        let register = async || up.orchestrator.register(&app.id, &registration).await.ok().map(|it| it.execution);
        let work = async { register().await.inspect(|execution| assert_eq!(on_disk(), execution.generation)) };
        let (acknowledged, was_hit) = disk.fail(part, fault, nth, work).await;
        if let Some(execution) = &acknowledged {
            assert_eq!(app.show().await.execution.as_ref(), Some(execution), "it was lost at write {nth}");
        }
        let execution = found("the repeat succeeds", register).await;
        assert_eq!((execution.generation, on_disk()), (nth + 1, nth + 1), "a generation was skipped or given twice");
        assert_eq!(app.visitor.post("/").await.generation(), execution.generation);
        if !was_hit {
            return assert!(nth > 3, "it made only {nth} writes");
        }
    }
}

#[tokio::test]
async fn control_keeps_each_registration_that_it_acknowledged_whichever_write_it_is_killed_at() {
    registrations("control", "kill").await;
}

#[tokio::test]
async fn control_acknowledges_no_registration_that_a_full_disk_kept_out() {
    registrations("control", "full").await;
}

#[tokio::test]
async fn netgtw_acknowledges_only_what_is_on_disk_whichever_write_kills_it_or_finds_the_disk_full() {
    registrations("worker-1", "kill").await;
    registrations("worker-1", "full").await;
}
