//! Control's API under Schemathesis, and keys and settings as OpenSSL and editors write them.

use std::path::Path;

use hatchway_api::operator::{NewApiKey, Role};
use hatchway_api::peer::ReceiverRole;
use hatchway_client::Client;
use hatchway_node::files;
use hatchway_node::listen::Listening;
use hatchway_testkit::process::{self, Started};

use crate::{output, programs, source, up};

/// Control runs alone, so that no orchestrator starts a command that Schemathesis has made up. The webhook is tried last
/// and by itself, so that control calls no address that it has made up either.
#[tokio::test]
async fn schemathesis_finds_no_server_error_and_no_departure_from_the_document() {
    let dir = tempfile::tempdir().unwrap();
    let mut control = process::command(programs().hatchway);
    control.args(["control", "--listen", "127.0.0.1:0", "--state-dir"]).arg(dir.path());
    let (_control, listening) = Started::ready::<Listening>(&mut control, &dir.path().join("control.log")).await;
    let (url, ca) = (format!("https://localhost:{}", listening.0["listen"].port()), dir.path().join("ca.pem"));
    let operator = files::read_secret(&dir.path().join("operator.key")).unwrap();
    let client = Client::new(&url, Some(&files::read_text(&ca).unwrap()), &operator).unwrap();
    let key = async |role, tenant: &str| {
        client.create_api_key(&NewApiKey { role, tenant: tenant.parse().ok() }).await.unwrap().key
    };
    let (orchestrator, tenant) = (key(Role::Orchestrator, "").await, key(Role::Tenant, "default").await);
    for (key, filter) in [
        (&orchestrator, "--exclude-path"),
        (&tenant, "--exclude-path"),
        (&operator, "--exclude-path"),
        (&operator, "--include-path"),
    ] {
        let mut run = process::command(source("target/venv/bin/schemathesis"));
        run.current_dir(&dir).arg("--config-file").arg(source("tests/outside/schemathesis.toml"));
        run.env("SCHEMATHESIS_HOOKS", source("tests/outside/schemathesis_hooks.py"))
            .env("PYTHONDONTWRITEBYTECODE", "1");
        run.args(["run", &format!("{url}/v1/openapi.json"), filter, "/v1/webhook", "--tls-verify"]).arg(&ca);
        let said = output(run.args(["--header", &format!("Authorization: Bearer {}", key.expose())]));
        println!("{}", said.lines().find(|line| line.contains(" generated,")).expect("a count of its cases"));
    }
}

fn sh(dir: &Path, script: &str) {
    output(process::command("sh").args(["-ec", script]).current_dir(dir));
}

/// As Notepad saves it.
fn windows(text: &str) -> String {
    format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))
}

#[tokio::test]
async fn settings_secrets_and_keys_work_as_people_save_them_or_the_error_names_the_file_and_the_cause() {
    let up = up().await;
    let (app, dir) = (up.app("saved").await, up.path(""));
    let new_certificate = "openssl req -x509 -days 2 -subj /CN=test";
    sh(
        &dir,
        &format!(
            "
        {new_certificate} -newkey rsa:2048 -nodes -keyout ca.key -out ca.pem
        openssl genrsa -traditional -out pkcs1.key 2048
        openssl genpkey -algorithm RSA -pkeyopt rsa_keygen_bits:4096 -out pkcs8.key
        openssl ecparam -genkey -name prime256v1 -out sec1.key
        openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384 -out p384.key
        openssl genpkey -algorithm ED25519 -out ed25519.key
        for kind in pkcs1 pkcs8 sec1 p384 ed25519; do
            {new_certificate}-leaf -key $kind.key -CA ca.pem -CAkey ca.key -text -out $kind.pem \\
                -addext subjectAltName=DNS:{} -addext basicConstraints=CA:FALSE
            {{ echo '# The issuer'; echo; cat ca.pem; }} >>$kind.pem
        done
        cat sec1.key sec1.pem >both.pem
        openssl pkey -in sec1.key -aes256 -passout pass:secret -out locked.key
        openssl x509 -in sec1.pem -outform DER -out sec1.der
        openssl genrsa -out short.key 1024
    ",
            app.visitor.host
        ),
    );
    let mut flags = up.receiver_flags(ReceiverRole::Proxy, "saved").await;
    let resave = |file: &Path| std::fs::write(file, windows(&files::read_text(file).unwrap())).unwrap();
    resave(flags["join-token-file"].as_ref());
    let mut proxy = |certificate: &str, key: &str| {
        flags.extend([("cert-file", certificate.into()), ("key-file", key.into())]);
        flags.extend([("domain", up.running.domain.to_uppercase() + "."), ("sandbox-memory", "64 mib".into())]);
        let lines: String = flags.iter().map(|(flag, value)| format!("{flag} = {value:?} # why\n")).collect();
        std::fs::write(up.path("proxy.toml"), windows(&lines)).unwrap();
        let mut command = up.command(&["proxy", "--config", "proxy.toml"]);
        command.current_dir(&dir);
        command
    };

    let pairs =
        ["pkcs1", "pkcs8", "sec1", "p384", "ed25519"].map(|kind| ["pem", "key"].map(|end| format!("{kind}.{end}")));
    for [certificate, key] in pairs.iter().chain([&["both.pem".into(), "both.pem".into()]]) {
        [certificate, key].into_iter().for_each(|file| resave(&up.path(file)));
        let (_proxy, listening) =
            Started::ready::<Listening>(&mut proxy(certificate, key), &up.path("saved.log")).await;
        let visitor = app
            .visitor
            .through(listening.0["https"])
            .trusting(&windows(&files::read_text(&up.path("ca.pem")).unwrap()));
        assert_eq!(visitor.get("/").await.text(), "saved", "{key}");
    }
    for (certificate, key, named, cause) in [
        ("sec1.pem", "locked.key", "locked.key", "unencrypted"),
        ("sec1.pem", "pkcs1.key", "pkcs1.key", "does not belong"),
        ("sec1.key", "sec1.pem", "sec1.key", "no PEM certificate"),
        ("sec1.der", "sec1.key", "sec1.der", "UTF-8"),
        ("sec1.pem", "short.key", "short.key", "2,048 bits"),
        ("sec1.pem", "absent.key", "absent.key", "No such file"),
    ] {
        let said = String::from_utf8(proxy(certificate, key).output().unwrap().stderr).unwrap();
        assert!(said.contains(named) && said.contains(cause), "{said}");
    }
}
