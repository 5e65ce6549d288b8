//! No log, metric, error or process argument holds a secret.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use hatchway_api::sandbox::Action;
use hatchway_policy::Protocol;
use hatchway_testkit::process::family;
use hatchway_testkit::web::{self, BOTH, full};

use crate::up_with;

fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    entries
        .flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] })
        .filter(|path| path.is_file())
        .collect()
}

#[tokio::test]
async fn no_secret_shows_anywhere_after_every_kind_of_use_and_misuse() {
    let up = up_with(&[("ACCESS_LOG", "true")]).await;
    let (app, other) = (up.app("discreet").await, up.app("other").await);
    let pinned = app.pinned(Protocol::Http).await;
    let api_key = up.say(&["api-key", "create", "--role", "tenant", "--tenant", "acme"]).await;
    let join_token = up.say(&["join-token", "--role", "proxy"]).await;
    let read = |name: &str| std::fs::read_to_string(up.path(name)).unwrap();
    let mut secrets = vec![
        app.visitor.credential.clone(),
        other.visitor.credential.clone(),
        pinned.credential.clone(),
        api_key,
        join_token,
    ];
    secrets
        .extend(["up/control/operator.key", "up/control/secret", "up/orchestrator.key", "up/run/proxy.join"].map(read));
    secrets.iter_mut().for_each(|secret| *secret = secret.trim().into());

    // Each is put where it belongs, and everywhere that it does not.
    let mut shown = Vec::new();
    for (secret, version) in secrets.iter().zip(BOTH.iter().cycle()) {
        for visitor in [&app.visitor, &app.visitor.holding(secret), &other.visitor.holding(&format!("{secret}x"))] {
            let mut connection = visitor.connect(*version).await;
            let request = connection
                .request("GET", &format!("/?key={secret}"))
                .header("authorization", secret)
                .header("cookie", secret);
            shown.push(format!("{:?}", connection.exchange(request, full("")).await.unwrap()));
        }
        shown.push(app.visitor.bare(app.visitor.holding(secret).head("GET /", "no colon\r\n").as_bytes()).await.0);
        let mut wrong_key = up.command(&["keys", "list"]);
        shown.push(format!("{:?}", wrong_key.env("HATCHWAY_API_KEY", format!("{secret}x")).output().unwrap()));
        for arguments in [
            &["token", "revoke", secret][..],
            &["sandbox", "show", secret],
            &["keys", "revoke", secret],
            &["status", secret],
        ] {
            shown.push(String::from_utf8(up.run(arguments).await.stderr).unwrap());
        }
    }
    app.act(Action::Move).await;
    up.say(&["keys", "rotate"]).await;
    assert_eq!(pinned.get("/").await.status, 409);
    up.say(&["token", "revoke", app.token.about.id.as_str()]).await;

    for command in [
        &["status"][..],
        &["sandbox", "list"],
        &["token", "list"],
        &["api-key", "list"],
        &["keys", "list"],
        &["receiver", "list"],
        &["policy"],
    ] {
        shown.extend([up.say(command).await, up.json(command).await.to_string()]);
    }
    shown.push(format!("{:?}", up.operator.events(0, false).await.unwrap()));
    for url in up.processes().into_iter().filter_map(|part| part.metrics) {
        let scrape = web::fetch(&url).await.unwrap().text().to_owned();
        assert!(!scrape.contains("discreet"), "a label holds a sandbox's id");
        shown.push(scrape);
    }
    let processes = family(up.process.pid())
        .into_iter()
        .flat_map(|pid| ["cmdline", "environ"].map(|file| format!("/proc/{pid}/{file}")));
    let (stores, logs): (Vec<_>, Vec<_>) =
        files_under(&up.path("")).into_iter().partition(|path| path.extension().is_none_or(|it| it != "log"));
    let database = stores.iter().filter(|path| path.to_string_lossy().contains("control.db"));
    for file in processes.map(PathBuf::from).chain(logs).chain(database.cloned()) {
        shown.push(String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).into_owned());
    }

    // The end of a secret is its unguessable part, except for a join token, whose end is public.
    let unguessable = |secret: &String| {
        if secret.starts_with("hwj_") { secret[8..28].to_owned() } else { secret[secret.len() - 20..].to_owned() }
    };
    for secret in secrets.iter().map(unguessable).chain(["PRIVATE KEY".into(), "whsec_".into(), "?key=".into()]) {
        let found = shown.iter().flat_map(|text| text.lines()).find(|line| line.contains(&secret));
        assert_eq!(found, None);
    }
    let access = format!(r#""sandbox":"discreet","port":{},"token":"{}""#, app.port, app.token.about.id);
    assert!(up.log("proxy").contains(&access), "the access log is not on");
    for change in
        ["sandbox_created", "execution_registered", "token_created", "token_revoked", "api_key_created", "key_rotated"]
    {
        assert!(up.log("control").contains(change), "the audit log lacks {change}");
    }
    let is_public = |path: &Path| ["lock", "up.json", "up.next"].iter().any(|name| path.ends_with(name));
    for file in stores.iter().filter(|path| !is_public(path)) {
        assert_eq!(std::fs::metadata(file).map_or(0, |file| file.permissions().mode() & 0o077), 0, "{file:?}");
    }
}
