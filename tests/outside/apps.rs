//! What people open in sandboxes: Vite and JupyterLab in Chromium, gRPC, PostgreSQL and OpenSSH. The screenshots are
//! left in target/tmp.

use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use futures_util::stream;
use hatchway_api::sandbox::Action;
use hatchway_testkit::pattern::Pattern;
use hatchway_testkit::process::{self, Started, cost};
use hatchway_testkit::ssh::Ssh;
use hatchway_testkit::web::streamed;
use hatchway_testkit::{App, Up, until};
use http::Version;
use serde_json::Value;

use crate::{output, python, source, up};

const APPS: &str = "tests/outside/apps.py";
const PORT: u16 = 4000;

fn script(up: &Up, words: &[&str]) -> String {
    let mut script = python(APPS);
    script.env("PROGRAM", &up.programs.hatchway).env("HATCHWAY_DIR", up.path("up"));
    output(script.env("SCREENSHOTS", env!("CARGO_TARGET_TMPDIR")).args(words))
}

/// The sandbox `real`, whose shell runs `command`.
async fn serving(up: &Up, flags: &[&str], command: &str) -> App {
    up.say(&[&["sandbox", "create", "real"], flags, &["--", "sh", "-c", command]].concat()).await;
    up.reach("real", [PORT, 0], Default::default()).await
}

async fn link(up: &Up, app: &App) -> String {
    up.say(&["url", app.id.as_str(), &app.port.to_string()]).await.trim().into()
}

/// As a deployment's is.
async fn secure_link(up: &Up, app: &App) -> String {
    let [http, https] = [up.running.http, up.running.https].map(|address| format!(":{}/", address.port()));
    link(up, app).await.replace("http:", "https:").replace(&http, &https)
}

#[tokio::test]
async fn vite_loads_from_a_link_once_it_listens_and_reloads_hot_after_a_move() {
    let up = up().await;
    let vite = source("target/js/node_modules/.bin/vite");
    let command = format!("until [ -e go ]; do sleep 0.05; done; exec {} --port {PORT}", vite.display());
    let app = serving(&up, &["--host", "localhost"], &command).await;
    script(&up, &["vite", &link(&up, &app).await, up.path("up/sandboxes/real").to_str().unwrap()]);

    // Vite lets the names below `localhost` in, so the refusal takes a name such as a deployment has.
    let request =
        format!("GET / HTTP/1.1\r\nHost: sandboxes.example\r\nHatchway-Sandbox: real\r\nHatchway-Port: {PORT}\r\n");
    let request = format!("{request}Hatchway-Token: {}\r\n\r\n", app.visitor.credential);
    assert!(app.visitor.bare(request.as_bytes()).await.0.starts_with("HTTP/1.1 200"));
    up.say(&["sandbox", "update", "real", "--host", "kept"]).await;
    until("Vite refuses the host", async || app.visitor.bare(request.as_bytes()).await.0.starts_with("HTTP/1.1 403"))
        .await;
}

#[tokio::test]
async fn a_jupyterlab_cell_runs_and_its_kernel_connection_survives_a_move() {
    let up = up().await;
    let flags = "--allow-root --no-browser --IdentityProvider.token= --LabApp.news_url=None --LabApp.extension_manager=readonly";
    let command = format!("HOME=$PWD exec {} lab --port {PORT} {flags}", source("target/venv/bin/jupyter").display());
    let app = serving(&up, &["--host", "localhost"], &command).await;
    script(&up, &["jupyter", &secure_link(&up, &app).await, up.path("up/sandboxes/real").to_str().unwrap()]);
}

#[tokio::test]
async fn a_preview_works_in_a_frame_on_a_listed_site_and_not_on_another() {
    let up = up().await;
    script(&up, &["framed", &secure_link(&up, &up.app("real").await).await]);
}

#[tokio::test]
async fn a_page_in_one_sandbox_can_do_nothing_to_another_unless_that_lists_it() {
    let up = up().await;
    let (victim, attacker) = (up.app("real").await, up.app("sibling").await);
    let links = [secure_link(&up, &victim).await, secure_link(&up, &attacker).await];
    assert_eq!(script(&up, &["siblings", &links[0], &links[1], "false"]), "\n");
    assert_eq!(victim.tally().await.posts, 0);
    assert_eq!(script(&up, &["siblings", &links[0], &links[1], "true"]), "frame read socket\n");
    assert_eq!(victim.tally().await.posts, 2);
}

#[tokio::test]
async fn grpc_has_unary_calls_two_way_streams_trailers_deadlines_and_cancellation() {
    let up = up().await;
    let command =
        format!("exec {} {} grpc_server {PORT}", source("target/venv/bin/python").display(), source(APPS).display());
    let app = serving(&up, &["--port", &PORT.to_string()], &command).await;
    script(&up, &["grpc_client", &up.running.https.to_string(), &app.visitor.host, &app.visitor.credential]);
}

#[tokio::test]
async fn psql_keeps_its_transaction_across_a_move() {
    let (up, data) = (up().await, tempfile::tempdir().unwrap());
    std::fs::set_permissions(&data, PermissionsExt::from_mode(0o777)).unwrap();
    let user =
        if nix::unistd::geteuid().is_root() { "setpriv --reuid=postgres --regid=postgres --clear-groups" } else { "" };
    let command = format!(
        "cd {}; PATH=$PATH:$(echo /usr/lib/postgresql/*/bin | tr ' ' :)
         {user} initdb --no-sync -A trust -U tester data && exec {user} postgres -D data -k '' -p {PORT}",
        data.path().display()
    );
    serving(&up, &["--port", &format!("{PORT}:tcp")], &command).await;
    let mut forward = up.command(&["forward", "real", &PORT.to_string(), "--listen", "127.0.0.1:0", "--json"]);
    let (_forward, said) = Started::ready::<Value>(&mut forward, &up.path("forward.log")).await;
    let psql = |commands: &[&str]| {
        let mut psql = process::command("psql");
        psql.args([
            "-XAtq",
            "-vON_ERROR_STOP=1",
            &format!("postgresql://tester@{}/postgres", said["listen"].as_str().unwrap()),
        ]);
        psql.args(commands.iter().flat_map(|command| ["-c", command])).env("HATCHWAY_DIR", up.path("up"));
        psql
    };
    until("it takes queries", async || psql(&["select 1"]).output().unwrap().status.success()).await;
    let relocate = format!("\\! {} sandbox move real", up.programs.hatchway.display());
    let said = output(&mut psql(&[
        "begin; create table t as select generate_series(1, 100) n",
        &relocate,
        "select sum(n) from t; commit",
    ]));
    assert_eq!(said, "real is running: generation 2, on worker-2\n5050\n");
    up.say(&["sandbox", "delete", "real"]).await;
}

#[tokio::test]
async fn an_scp_in_progress_survives_moves_with_its_checksum_intact() {
    let up = up().await;
    let ssh = Ssh::new(up.path("ssh"));
    let server = shlex::try_join(ssh.server(PORT).iter().map(String::as_str)).unwrap();
    let app = serving(&up, &["--port", &format!("{PORT}:tcp")], &format!("exec {server}")).await;
    let client = |program| {
        let mut client = ssh.client(program);
        client.arg(format!("-oProxyCommand={} forward real {PORT} --stdio", up.programs.hatchway.display()));
        client.env("HATCHWAY_DIR", up.path("up")).current_dir(up.path("")).stdin(Stdio::null());
        client
    };
    std::fs::write(up.path("sent"), Pattern::pieces(48 << 20).flatten().collect::<Vec<_>>()).unwrap();
    let copy = up.path("copy").display().to_string();
    let mut scp = client("scp").args(["-l", "100000", "sent", &format!("real:{copy}")]).spawn().unwrap();
    for share in [8, 20] {
        until("it is under way", async || std::fs::metadata(&copy).is_ok_and(|it| it.len() > share << 20)).await;
        app.act(Action::Move).await;
        assert!(scp.try_wait().unwrap().is_none(), "it ended before the move");
    }
    assert!(scp.wait().unwrap().success());
    let sum = output(process::command("sha256sum").stdin(std::fs::File::open(up.path("sent")).unwrap()));
    assert_eq!(output(client("ssh").args(["real", &format!("sha256sum < {copy}")])), sum);
}

#[tokio::test]
async fn five_gibibytes_are_uploaded_whole_in_constant_memory() {
    let up = up().await;
    let (mut connection, total) = (up.app("large").await.visitor.connect(Version::HTTP_11).await, 5_u64 << 30);
    let request = connection.request("POST", "/upload").header("content-length", total);
    assert_eq!(
        connection.exchange(request, streamed(stream::iter(Pattern::pieces(total)))).await.unwrap().text(),
        total.to_string()
    );
    for process in up.processes() {
        assert!(cost(process.pid).peak_resident < 64 << 20, "{}", process.role);
    }
}
