//! curl, Chromium, `websockets` and PyJWT.

use std::path::Path;

use hatchway_policy::Protocol;
use hatchway_testkit::process::{self, Started};
use hatchway_testkit::{App, Up, free_port};
use serde_json::{Value, json};

use crate::{output, programs, python, up};

const CLIENTS: &str = "tests/outside/clients.py";

/// A sandbox that runs `command` with a port as its last argument.
async fn serving(up: &Up, command: &[&str]) -> App {
    let port = free_port();
    let text = port.to_string();
    up.say(&[&["sandbox", "create", "real", "--port", &text, "--"], command, &[&text]].concat()).await;
    up.reach("real", [port, 0], Default::default()).await
}

#[tokio::test]
async fn the_curl_line_that_up_prints_reaches_the_server() {
    let dir = tempfile::TempDir::with_prefix("with a space").unwrap();
    std::fs::write(dir.path().join("index.html"), "from the current directory").unwrap();
    let port = free_port().to_string();
    let mut up = process::command(programs().hatchway);
    up.args(["up", "--dir", "state", "--https", "127.0.0.1:0", "--http", "127.0.0.1:0", "--port", &port]);
    let mut up = Started::spawn(
        up.args(["--", "python3", "-m", "http.server", &port]).current_dir(&dir),
        &dir.path().join("log"),
    );
    let line = up.line(|line| line.starts_with("curl ")).await.unwrap();
    for (flag, version) in [("--http1.1", "1.1"), ("--http2", "2")] {
        let said = output(process::command("sh").args(["-c", &format!("{line} {flag} -w ' %{{http_version}}'")]));
        assert_eq!(said, format!("from the current directory {version}"));
    }
}

#[tokio::test]
async fn chromium_loads_a_page_and_its_script_with_the_token_as_a_header() {
    let up = up().await;
    let script =
        "fetch('data.txt').then(r => r.text()).then(text => document.body.innerHTML = `<p id=fetched>${text}`)";
    std::fs::create_dir(up.path("site")).unwrap();
    for (name, text) in
        [("index.html", "<body><script src=app.js></script>"), ("app.js", script), ("data.txt", "hello")]
    {
        std::fs::write(up.path("site").join(name), text).unwrap();
    }
    let app = serving(&up, &["python3", "-m", "http.server", "--directory", up.path("site").to_str().unwrap()]).await;
    let url = format!("https://{}:{}/", app.visitor.host, up.running.https.port());
    let mut chromium = python(CLIENTS);
    chromium.args(["chromium", &url]).arg(up.path("up/tls/cert.pem")).arg(&app.visitor.credential);
    assert_eq!(output(chromium.arg(Path::new(env!("CARGO_TARGET_TMPDIR")).join("refusal.png"))), "hello h2\n");
}

#[tokio::test]
async fn pythons_websockets_talks_to_its_own_server_with_compression() {
    let (up, server) = (up().await, python(CLIENTS));
    let command: Vec<_> =
        [server.get_program()].into_iter().chain(server.get_args()).map(|it| it.to_str().unwrap()).collect();
    let app = serving(&up, &[&command[..], &["echo_server"]].concat()).await;
    let mut client = python(CLIENTS);
    client.args(["websockets", &app.visitor.host, &up.running.https.port().to_string()]).arg(&up.running.ca);
    assert_eq!(output(client.arg(&app.visitor.credential)), "401\n");
}

#[tokio::test]
async fn pyjwt_verifies_a_capability_from_the_published_key_set() {
    let up = up().await;
    let app = up.app("signed").await;
    let retiring = app.pinned(Protocol::Http).await.credential;
    up.say(&["keys", "rotate"]).await;
    let verify = |capability: &str| {
        let mut command = python(CLIENTS);
        command.args(["pyjwt", &up.running.control]).arg(&up.running.ca).arg(capability);
        command
    };
    for capability in [&retiring, &app.pinned(Protocol::Http).await.credential] {
        let claims: Value = serde_json::from_str(&output(&mut verify(capability))).unwrap();
        assert_eq!(
            [&claims["execution"], &claims["purpose"]],
            [&json!(app.show().await.execution), &json!(app.purpose(Protocol::Http))]
        );
    }
    up.operator.replace_keys().await.unwrap();
    assert!(
        String::from_utf8(verify(&retiring).output().unwrap().stderr).unwrap().contains("Unable to find a signing key")
    );
}
