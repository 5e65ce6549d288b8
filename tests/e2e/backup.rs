//! Backups, and the secret that the store is encrypted under.

use hatchway_api::operator::{NewApiKey, Role};
use hatchway_api::peer::ReceiverRole;
use hatchway_api::sandbox::Action;
use hatchway_api::token::NewToken;
use hatchway_api::{Code, now};
use hatchway_policy::{Capability, Protocol};
use hatchway_testkit::load::Load;
use hatchway_testkit::process::Started;
use hatchway_testkit::web::BOTH;
use sqlx::{Connection, Executor};

use crate::bypass::{self, Worker};
use crate::up;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_backup_taken_under_load_restores_to_a_system_in_which_nothing_earlier_is_good() {
    let up = up().await;
    let app = up.app("restored").await;
    let tenant = NewApiKey { role: Role::Tenant, tenant: "default".parse().ok() };
    let tenant = up.operator.create_api_key(&tenant).await.unwrap().key;
    let (old_proxy, old_key) = (bypass::join(&up, ReceiverRole::Proxy, "old").await, bypass::signing_key(&up).await);
    let load = Load::default();
    load.requests(app.visitor.connect(BOTH[0]).await, "restored");
    let file = up.path("backup.db").display().to_string();
    let writes = async {
        for _ in 0..20 {
            up.operator.create_token(&app.id, &NewToken::default()).await.unwrap();
            app.act(Action::Move).await;
        }
    };
    tokio::join!(writes, async {
        load.progress().await;
        up.say(&["backup", &file]).await
    });
    assert_eq!(load.finish().await, [""; 0]);

    // What the backup does not know of.
    up.operator.revoke_token(&app.token.about.id).await.unwrap();
    up.say(&["keys", "rotate"]).await;
    up.say(&["sandbox", "create", "later"]).await;
    let (generation, serial) = (app.act(Action::Move).await.generation, up.operator.keys().await.unwrap().serial);
    let (pinned, old_operator) =
        (app.pinned(Protocol::Http).await, hatchway_node::files::read_secret(&up.running.api_key_file).unwrap());
    assert!(String::from_utf8(up.run(&["restore", &file]).await.stderr).unwrap().contains("another process is using"));

    let up = up.again(&[], async |up| {
        let said = up.json(&["restore", &file]).await;
        assert_eq!(said["operator_key"], std::fs::read_to_string(&up.running.api_key_file).unwrap().trim());
    });
    let up = up.await;
    let sandbox = up.operator.act(&app.id, Action::Resume, None).await.unwrap();
    assert!(sandbox.generation > generation && up.operator.keys().await.unwrap().serial > serial);
    let fresh = up.reach("restored", [app.port, 0], Default::default()).await.visitor;
    assert_eq!(fresh.get("/").await.text(), "restored");
    up.say(&["sandbox", "create", "later"]).await;

    let forged = Capability::new(sandbox.execution.unwrap(), app.purpose(Protocol::Http), now()).sign(&old_key);
    for credential in [&app.visitor.credential, &pinned.credential, &forged] {
        assert_eq!(fresh.holding(credential).get("/").await.outcome(), (401, "unauthorized"));
    }
    for key in [tenant, old_operator] {
        assert_eq!(up.client(&key).sandboxes().await.unwrap_err().code(), Some(Code::Unauthorized));
    }
    let (worker, purpose) = (Worker::find(&up, "worker-1").await, app.purpose(Protocol::Http));
    let good = up.operator.capability(&app.id, purpose).await.unwrap().capability;
    let as_old_proxy =
        async { worker.connect(old_proxy.client_config()).await?.tunnel(&app.id, good.expose(), purpose, None).await };
    assert!(as_old_proxy.await.is_err());
}

#[tokio::test]
async fn the_store_opens_only_under_its_secret_which_can_be_changed() {
    let mut up = up().await;
    let (before, seed) = (up.operator.bundle().await.unwrap(), bypass::signing_key(&up).await.to_bytes());
    assert!(up.process.interrupt());
    let stored = ["", "-wal"]
        .map(|suffix| std::fs::read(up.path(&format!("up/control/control.db{suffix}"))).unwrap_or_default())
        .concat();
    for secret in [&seed[..], serde_json::json!(seed).to_string().as_bytes(), b"PRIVATE KEY", b"whsec_"] {
        assert!(!stored.windows(secret.len()).any(|window| window == secret));
    }

    let [dir, old, new] = ["up/control", "old", "up/control/secret"].map(|name| up.path(name).display().to_string());
    std::fs::rename(&new, &old).unwrap();
    std::fs::write(&new, "\u{feff}another secret, of thirty-two characters or more\r\n").unwrap();
    let control =
        |more: &[&str]| up.command(&[&["control", "--listen", "127.0.0.1:0", "--state-dir", &dir], more].concat());
    let refusal = |more: &[&str]| String::from_utf8(control(more).output().unwrap().stderr).unwrap();
    assert!(refusal(&[]).contains("not the one that the store is encrypted under"));
    drop(
        Started::ready::<serde_json::Value>(&mut control(&["--old-secret-file", &old]), &up.path("control.log")).await,
    );
    assert!(refusal(&["--secret-file", &old]).contains("not the one that the store is encrypted under"));
    let up = up.again(&[], async |_| ()).await;
    assert_eq!(up.operator.bundle().await.unwrap().keys[0].kid, before.keys[0].kid);
}

#[tokio::test]
async fn a_corrupt_or_newer_file_is_refused_by_name_and_left_untouched() {
    let mut up = up().await;
    assert!(up.process.interrupt());
    let newer = br#"{"format": 2, "data": {}}"#;
    let store = format!("sqlite://{}", up.path("up/control/control.db").display());
    let changed = async |statement| {
        let mut database = sqlx::SqliteConnection::connect(&store).await.unwrap();
        database.execute(statement).await.unwrap();
        database.close().await.unwrap();
        std::fs::read(up.path("up/control/control.db")).unwrap()
    };
    let (newer_store, mut damaged) =
        (changed("UPDATE store SET format = 2").await, changed("UPDATE store SET format = 1").await);
    let last_page = damaged.len() - 4096;
    damaged[last_page..].fill(0xff);
    for (file, contents, cause) in [
        ("up/control/control.db", &newer_store[..], "format 2"),
        ("up/control/control.db", &damaged, "corrupt"),
        ("up/control/control.db", b"", "missing or empty"),
        ("up/worker-1/records/demo.json", &newer[..], "format 2"),
        ("up/worker-2/trust.json", b"{\"format\": 1, \"da", "corrupt"),
        ("up/control/control.db", b"this is not a database, and never was one", "not a database"),
        ("up/directory.json", newer, "format 2"),
    ] {
        let good = std::fs::read(up.path(file)).unwrap();
        let wal = up.path(&format!("{file}-wal"));
        let moved = std::fs::rename(&wal, up.path("wal")).is_ok();
        std::fs::write(up.path(file), contents).unwrap();
        let said =
            String::from_utf8(up.run(&["up", "--https", "127.0.0.1:0", "--http", "127.0.0.1:0"]).await.stderr).unwrap();
        assert!(said.contains(file) && said.contains(cause), "{said}");
        assert_eq!(std::fs::read(up.path(file)).unwrap(), contents);
        std::fs::write(up.path(file), good).unwrap();
        assert!(!moved || std::fs::rename(up.path("wal"), wal).is_ok());
    }
}
