//! Control on one core, with a full store. The benchmark stands in for a proxy, and for a worker that verifies nothing.

use std::cell::Cell;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use hatchway_api::execution::Registration;
use hatchway_api::internal::{Acknowledgement, Change, GrantAnswer, GrantRequest, path};
use hatchway_api::operator::{NewApiKey, Role};
use hatchway_api::peer::ReceiverRole;
use hatchway_api::sandbox::NewSandbox;
use hatchway_api::token::NewToken;
use hatchway_client::Client;
use hatchway_node::listen::Listening;
use hatchway_node::{Node, files};
use hatchway_policy::record::Record;
use hatchway_policy::{SandboxId, Substrate, examples};
use hatchway_testkit::Programs;
use hatchway_testkit::manual::join;
use hatchway_testkit::postgres::{self, Postgres};
use hatchway_testkit::process::{self, Started};
use sqlx::{AssertSqlSafe, Connection};
use tokio_util::task::AbortOnDropHandle;

use crate::cores::Cores;
use crate::report::table;

const SANDBOXES: u64 = 100_000;
const TOKENS: u64 = 1_000_000;
/// The one that all the others are copies of.
const MODEL: &str = "box1000000000";
const SPAN: Duration = Duration::from_secs(5);

pub async fn run(programs: Programs) -> Result<String> {
    let cores = Cores::find()?;
    cores.pin_to_load()?;
    let server = Postgres::start();
    let mut rows = Vec::new();
    for (name, database) in [("SQLite", None), ("PostgreSQL", Some(postgres::database(server.dir())))] {
        let [grants, registrations] = measure(&programs, &cores, database).await?;
        println!("{name}: {grants:.0} grants and {registrations:.0} registrations a second");
        rows.push([name.into(), format!("{grants:.0}"), format!("{registrations:.0}")]);
    }
    Ok(table(&["a second, on", "grants (target 5,000)", "registrations (target 500)"], rows))
}

async fn measure(programs: &Programs, cores: &Cores, database: Option<String>) -> Result<[f64; 2]> {
    let dir = tempfile::tempdir()?;
    let mut command = process::command(&programs.hatchway);
    command.args(["control", "--listen", "127.0.0.1:0", "--state-dir"]).arg(dir.path());
    command.envs(database.iter().map(|url| ("HATCHWAY_DATABASE", url)));
    cores.pin_to_proxies()?;
    let (_control, listening) = Started::ready::<Listening>(&mut command, &dir.path().join("control.log")).await;
    cores.pin_to_load()?;
    let (url, ca) = (format!("https://{}", listening.0["listen"]), files::read_text(&dir.path().join("ca.pem"))?);
    let operator = Client::new(&url, Some(&ca), &files::read_secret(&dir.path().join("operator.key"))?)?;
    let key = operator.create_api_key(&NewApiKey { role: Role::Orchestrator, tenant: None }).await?.key;
    let orchestrator = Client::new(&url, Some(&ca), &key)?;
    let (proxy, _proxy) = receiver(&operator, &url, dir.path(), ReceiverRole::Proxy).await?;
    let _worker = receiver(&operator, &url, dir.path(), ReceiverRole::Netgtw).await?;

    let registration = |replaces| Registration {
        replaces,
        worker: "netgtw".parse().unwrap(),
        substrate: Substrate::Firecracker,
        activation: format!("launch-{replaces}").parse().unwrap(),
        endpoint: examples::record(1, 1, hatchway_policy::record::RecordState::Active).endpoint,
        owner: None,
        forked_from: None,
    };
    let model =
        orchestrator.create_sandbox(&NewSandbox { id: Some(MODEL.parse()?), ..NewSandbox::default() }).await?.id;
    orchestrator.register(&model, &registration(0)).await?;
    orchestrator.create_token(&model, &NewToken::default()).await?;
    fill(&database.unwrap_or(format!("sqlite://{}", dir.path().join("control.db").display()))).await?;

    // A step that shares no factor with the count, so that no two in a row are near each other.
    let scattered = |number: u64, count: u64| 1 + number * 618_033 % count;
    let sandbox = |number: u64| format!("box{}", 1_000_000_001 + (number - 1) % SANDBOXES).parse::<SandboxId>();
    let grants = rate(async |number| {
        let number = scattered(number, TOKENS);
        let token = serde_json::from_value(format!("{}{}", 1_000_000_000 + number, "A".repeat(33)).into())?;
        let request = GrantRequest { token, sandbox: sandbox(number)?, purpose: examples::http(80), first: false };
        let answer = proxy.call(path::GRANT, &request).await?;
        ensure!(matches!(&answer, GrantAnswer::Granted(it) if it.capability.is_some()), "{answer:?}");
        Ok(())
    })
    .await?;
    let registrations = rate(async |number| {
        let registered = orchestrator.register(&sandbox(scattered(number, SANDBOXES))?, &registration(1)).await?;
        ensure!(registered.execution.generation == 2 && registered.predecessor_confirmed, "{registered:?}");
        Ok(())
    });
    Ok([grants, registrations.await?])
}

/// It follows the feed, and acknowledges every record.
async fn receiver(
    operator: &Client,
    url: &str,
    dir: &Path,
    role: ReceiverRole,
) -> Result<(Arc<Node>, AbortOnDropHandle<()>)> {
    let node = join(operator, url, dir.join(role.as_str()), role, Some("127.0.0.1:1".into())).await;
    let following = node.clone();
    let task = tokio::spawn(async move {
        let acknowledge = |change| {
            let Change::Record(Record { serial, state, execution, .. }) = change else { return };
            let (sandbox, generation, attempt) = (execution.sandbox.id, execution.generation, execution.attempt);
            let ack = Acknowledgement { sandbox, generation, attempt, serial, state, drained: None, refused: None };
            let node = following.clone();
            tokio::spawn(async move { node.call::<()>(path::ACKNOWLEDGE, &ack).await });
        };
        following.follow(acknowledge).await;
    });
    Ok((node, AbortOnDropHandle::new(task)))
}

/// Copies the model's rows, since making them through the API would take many minutes.
async fn fill(url: &str) -> Result<()> {
    sqlx::any::install_default_drivers();
    let numbers = |count| {
        format!("WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})")
    };
    let (id, digest) = (
        format!("('box' || (1000000001 + (n - 1) % {SANDBOXES}))"),
        format!("((1000000000 + n) || '{}')", "A".repeat(33)),
    );
    let statements = format!(
        "{} INSERT INTO sandboxes SELECT {id}, tenant, state, worker, due, replace(doc, id, {id}) FROM numbers, sandboxes;
         {} INSERT INTO tokens SELECT {digest}, 'tok-' || n, {id}, api_key, expires, replace(doc, sandbox, {id}) FROM numbers, tokens;
         {}",
        numbers(SANDBOXES),
        numbers(TOKENS),
        if url.starts_with("sqlite") { "PRAGMA wal_checkpoint(TRUNCATE)" } else { "ANALYZE; CHECKPOINT" },
    );
    let mut store = sqlx::AnyConnection::connect(url).await?;
    sqlx::raw_sql(AssertSqlSafe(statements)).execute(&mut store).await?;
    Ok(store.close().await?)
}

/// How many calls are answered in a second, with 64 under way.
async fn rate(call: impl AsyncFn(u64) -> Result<()>) -> Result<f64> {
    let (next, started) = (Cell::new(0), Instant::now());
    let caller = async |_| {
        while started.elapsed() < SPAN {
            call(next.replace(next.get() + 1)).await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..64).map(caller)).await?;
    Ok(next.get() as f64 / started.elapsed().as_secs_f64())
}
