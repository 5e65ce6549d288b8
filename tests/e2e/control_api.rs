//! Who may ask control for what, and its promises about registrations.

use hatchway_api::internal::{Acknowledgement, Feed, FeedRequest, GrantRequest, JoinRequest, RouteRequest, path};
use hatchway_api::operator::{JoinToken, NewApiKey, NewJoinToken, Role};
use hatchway_api::peer::ReceiverRole;
use hatchway_api::sandbox::{Action, NewSandbox};
use hatchway_api::token::NewToken;
use hatchway_api::{Code, Secret};
use hatchway_client::Transport;
use hatchway_client::transport::trusting;
use hatchway_policy::Protocol;
use hatchway_policy::record::RecordState;
use hatchway_policy::route::State;
use hatchway_testkit::process::{Signal, signal};
use hatchway_testkit::{PATIENCE, Up, until};
use http::Method;
use serde_json::{Value, json};

use crate::{bypass, up};
use hatchway_testkit::manual::{Launch, Manual};

fn transport(up: &Up, key: Option<&Secret>) -> Transport {
    let tls = trusting(Some(&std::fs::read_to_string(&up.running.ca).unwrap())).unwrap();
    let transport = Transport::new(&up.running.control, tls, None).unwrap();
    key.into_iter().fold(transport, |transport, key| transport.with_key(key).unwrap())
}

async fn key(up: &Up, role: Role, tenant: &str) -> Secret {
    up.operator.create_api_key(&NewApiKey { role, tenant: tenant.parse().ok() }).await.unwrap().key
}

/// Who may make each call, when what it names is the tenant `own`'s.
fn allowed(operation: &str) -> &'static [&'static str] {
    match operation {
        "show_bundle" => &["nobody", "unknown", "operator", "orchestrator", "own", "other"],
        "show_ingress" | "show_policy" | "list_sandboxes" | "list_events" => {
            &["operator", "orchestrator", "own", "other"]
        }
        "create_sandbox" | "show_sandbox" | "update_sandbox" | "delete_sandbox" | "act_on_sandbox" | "create_token"
        | "list_tokens" | "extend_token" | "revoke_token" | "create_capability" | "explain_credential" => {
            &["operator", "orchestrator", "own"]
        }
        "set_webhook" | "remove_webhook" | "create_join_token" | "list_receivers" | "revoke_receiver" => {
            &["operator", "orchestrator"]
        }
        "register_execution" | "update_execution" | "drain_execution" | "retire_execution" => &["orchestrator"],
        "list_keys" | "rotate_keys" | "replace_keys" | "revoke_key" | "back_up" | "create_api_key"
        | "list_api_keys" | "revoke_api_key" | "set_policy" => &["operator"],
        _ => panic!("say here who may {operation}"),
    }
}

/// `route`, naming things that are made for this one call.
async fn fresh_path(up: &Up, route: &str) -> String {
    let new = NewSandbox { tenant: "own".parse().ok(), ..NewSandbox::default() };
    let id = up.orchestrator.create_sandbox(&new).await.unwrap().id;
    let named = match route.split('/').nth(2).filter(|_| route.contains('{')) {
        Some("tokens") => up.operator.create_token(&id, &NewToken::default()).await.unwrap().about.id.to_string(),
        Some("keys") => up.operator.keys().await.unwrap().keys.remove(0).kid.to_string(),
        Some("receivers") => bypass::join(up, ReceiverRole::Netgtw, id.as_str()).await.peer.name.to_string(),
        Some("api-keys") => {
            let new = NewApiKey { role: Role::Orchestrator, tenant: None };
            up.operator.create_api_key(&new).await.unwrap().about.id.to_string()
        }
        _ => id.to_string(),
    };
    ["{id}", "{name}", "{kid}"]
        .iter()
        .fold(route.replace("{generation}", "0"), |path, place| path.replace(place, &named))
}

#[tokio::test]
async fn each_route_of_the_document_serves_the_keys_that_it_is_for_and_no_other() {
    let up = up().await;
    up.orchestrator.remove_webhook().await.unwrap();
    let mut callers =
        vec![("nobody", transport(&up, None)), ("unknown", transport(&up, Some(&Secret::generate("hwk_"))))];
    for (who, role, tenant) in [
        ("operator", Role::Operator, ""),
        ("orchestrator", Role::Orchestrator, ""),
        ("own", Role::Tenant, "own"),
        ("other", Role::Tenant, "other"),
    ] {
        callers.push((who, transport(&up, Some(&key(&up, role, tenant).await))));
    }
    let document: Value = callers[0].1.call(Method::GET, "/v1/openapi.json", None::<&()>, PATIENCE).await.unwrap();
    let (purpose, launch) = (hatchway_policy::examples::http(80), Launch::boot(&up, "private", &[]).await);
    let bodies = json!({
        "register_execution": launch.registration(&up, 9, "worker-1"),
        "retire_execution": { "state": "stopped" },
        "act_on_sandbox": { "action": "pause" },
        "create_capability": { "purpose": purpose },
        "explain_credential": { "purpose": purpose, "credential": "x" },
        "extend_token": { "ttl": "2h" },
        "set_webhook": { "url": "http://127.0.0.1:1/" },
        "create_api_key": { "role": "operator" },
        "create_join_token": { "role": "netgtw" },
        "create_sandbox": { "tenant": "own" },
    });
    let mut walked = 0;
    for (route, operations) in document["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            let (name, method) = (operation["operationId"].as_str().unwrap(), method.to_uppercase());
            for (who, transport) in &callers {
                let path = fresh_path(&up, route).await;
                let answer = transport.call::<Value>(method.parse().unwrap(), &path, bodies.get(name), PATIENCE).await;
                let code = answer.as_ref().err().and_then(hatchway_client::Error::code);
                let is_right = match (allowed(name).contains(who), *who) {
                    (true, "other") => {
                        answer.as_ref().is_ok_and(|it| it.get("items").is_none_or(|items| *items == json!([])))
                    }
                    (true, _) => {
                        !matches!(code, Some(Code::Unauthorized | Code::Forbidden | Code::NotFound | Code::BadRequest))
                    }
                    (false, "nobody" | "unknown") => code == Some(Code::Unauthorized),
                    // Another tenant's sandbox looks like none.
                    (false, "other") if allowed(name).contains(&"own") && route.contains('{') => {
                        code == Some(Code::NotFound)
                    }
                    (false, _) => code == Some(Code::Forbidden),
                };
                assert!(is_right, "{name} by {who}: {answer:?}");
            }
            walked += 1;
        }
    }
    assert!(walked >= 30, "{walked}");
    let text = document.to_string();
    for reference in text.split("#/components/schemas/").skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(document["components"]["schemas"].get(name).is_some(), "{name} is not defined");
    }
}

#[tokio::test]
async fn a_tenant_has_its_own_sandboxes_and_an_id_never_passes_to_another() {
    let up = up().await;
    let [acme, zenith] =
        [up.client(&key(&up, Role::Tenant, "acme").await), up.client(&key(&up, Role::Tenant, "zenith").await)];
    let new = NewSandbox { id: "web".parse().ok(), ..NewSandbox::default() };
    let web = acme.create_sandbox(&new).await.unwrap();
    assert_eq!((web.tenant.as_str(), web.state), ("acme", State::Running));
    assert_eq!(acme.act(&web.id, Action::Pause, None).await.unwrap().state, State::Paused);
    assert_eq!((acme.sandboxes().await.unwrap().len(), up.operator.sandboxes().await.unwrap().len()), (1, 2));
    let launch = Launch::boot(&up, "web", &[]).await;
    for client in [&acme, &up.operator] {
        let refusal = client.register(&web.id, &launch.registration(&up, 1, "worker-1")).await.unwrap_err();
        assert_eq!(refusal.code(), Some(Code::Forbidden));
    }
    acme.delete_sandbox(&web.id).await.unwrap();
    assert_eq!(zenith.create_sandbox(&new).await.unwrap_err().code(), Some(Code::Conflict));
    assert_ne!(acme.create_sandbox(&new).await.unwrap().uid, web.uid);
}

#[tokio::test]
async fn of_two_racing_registrations_one_wins_and_a_repeat_gives_the_same_execution() {
    let up = up().await;
    let manual = Manual::create(&up, "raced").await;
    let (one, other) = (Launch::boot(&up, "raced", &[]).await, Launch::boot(&up, "raced", &[]).await);
    let register = async |registration| up.orchestrator.register(&manual.app.id, &registration).await;
    for replaces in 0..10 {
        let rivals = [one.registration(&up, replaces, "worker-1"), other.registration(&up, replaces, "worker-2")];
        let (won, lost, winner) = match tokio::join!(register(rivals[0].clone()), register(rivals[1].clone())) {
            (Ok(won), Err(lost)) => (won, lost, &rivals[0]),
            (Err(lost), Ok(won)) => (won, lost, &rivals[1]),
            both => panic!("{both:?}"),
        };
        assert_eq!((won.execution.generation, lost.code()), (replaces + 1, Some(Code::Conflict)));
        assert_eq!(register(winner.clone()).await.unwrap().execution, won.execution);
    }
    assert_eq!(register(one.registration(&up, 3, "worker-1")).await.unwrap_err().code(), Some(Code::Conflict));
    assert_eq!(up.orchestrator.drain(&manual.app.id, 9, None).await.unwrap_err().code(), Some(Code::Conflict));
    assert_eq!(manual.app.visitor.get("/").await.generation(), 10);
}

#[tokio::test]
async fn nothing_is_routed_to_an_execution_before_its_own_worker_acknowledges_it() {
    let up = up().await;
    let manual = Manual::create(&up, "pending").await;
    let (app, _first) = (&manual.app, manual.launch(&up, "worker-1").await);
    let rogue = bypass::join(&up, ReceiverRole::Netgtw, "rogue").await;
    let proxy = bypass::join(&up, ReceiverRole::Proxy, "bypass").await;
    signal(up.part("worker-2").pid, Signal::SIGSTOP);
    let registration = Launch::boot(&up, "pending", &[]).await;
    let (launch, registration) = (&registration, registration.registration(&up, 1, "worker-2"));
    let silent = up.orchestrator.register(&app.id, &registration).await.unwrap_err();
    assert_eq!(silent.code(), Some(Code::Unavailable));

    let state = RecordState::Active;
    let ack = Acknowledgement {
        sandbox: app.id.clone(),
        generation: 2,
        attempt: 1,
        serial: 1 << 40,
        state,
        drained: None,
        refused: None,
    };
    rogue.call::<()>(path::ACKNOWLEDGE, &ack).await.unwrap();
    assert_eq!(proxy.call::<()>(path::ACKNOWLEDGE, &ack).await.unwrap_err().code(), Some(Code::Forbidden));
    assert_eq!((app.show().await.generation, app.visitor.get("/").await.generation()), (1, 1));

    signal(up.part("worker-2").pid, Signal::SIGCONT);
    assert_eq!(up.orchestrator.register(&app.id, &registration).await.unwrap().execution.generation, 2);
    until("it is routed to", async || app.visitor.get("/dialler").await.text() == launch.guest.pid().to_string()).await;
}

#[tokio::test]
async fn a_worker_reads_only_its_own_records_and_can_get_no_capability() {
    let up = up().await;
    let app = up.app("hidden").await;
    let worker = bypass::join(&up, ReceiverRole::Netgtw, "rogue").await;
    let grant = GrantRequest {
        first: true,
        token: Some(app.token.token.digest()),
        sandbox: app.id.clone(),
        purpose: app.purpose(Protocol::Http),
    };
    let route = RouteRequest { sandbox: app.id.clone(), after: None, wake: false };
    assert_eq!(worker.call::<Value>(path::GRANT, &grant).await.unwrap_err().code(), Some(Code::Forbidden));
    assert_eq!(worker.call::<Value>(path::ROUTE, &route).await.unwrap_err().code(), Some(Code::Forbidden));
    let feed: Feed =
        worker.call(path::FEED, &FeedRequest { after: Some(0), report: Default::default() }).await.unwrap();
    assert!(feed.entries.len() == 2 && !json!(feed).to_string().contains("hidden"));

    let operator = transport(&up, Some(&key(&up, Role::Operator, "").await));
    let without_certificate = operator.call::<Value>(Method::POST, path::GRANT, Some(&grant), PATIENCE).await;
    assert_eq!(without_certificate.unwrap_err().code(), Some(Code::Unauthorized));
    let proxy = bypass::join(&up, ReceiverRole::Proxy, "bypass").await;
    assert!(proxy.call::<Value>(path::GRANT, &grant).await.is_ok());
    up.say(&["receiver", "revoke", "bypass"]).await;
    assert_eq!(proxy.call::<Value>(path::GRANT, &grant).await.unwrap_err().code(), Some(Code::Unauthorized));
}

#[tokio::test]
async fn a_join_token_gives_only_its_own_role_and_no_name_that_is_taken() {
    let up = up().await;
    let token = async |name: &str| {
        let new = NewJoinToken { role: ReceiverRole::Netgtw, name: name.parse().ok(), ttl: None };
        up.operator.create_join_token(&new).await.unwrap().token.expose().parse::<JoinToken>().unwrap().secret
    };
    let join = async |token: &Secret, role, name: &str| {
        let request = hatchway_node::identity::key_and_request().unwrap().1;
        let request = JoinRequest { token: token.clone(), role, name: name.parse().unwrap(), request };
        transport(&up, None).call::<Value>(Method::POST, path::JOIN, Some(&request), PATIENCE).await.err()?.code()
    };
    let (any, named) = (token("").await, token("worker-9").await);
    assert_eq!(join(&Secret::generate("hwj_"), ReceiverRole::Netgtw, "new").await, Some(Code::Unauthorized));
    assert_eq!(join(&any, ReceiverRole::Proxy, "new").await, Some(Code::Forbidden));
    assert_eq!(join(&any, ReceiverRole::Netgtw, "worker-1").await, Some(Code::Conflict));
    assert_eq!(join(&named, ReceiverRole::Netgtw, "new").await, Some(Code::Forbidden));
    assert_eq!(join(&named, ReceiverRole::Netgtw, "worker-9").await, None);
    up.say(&["receiver", "revoke", "worker-9"]).await;
    assert_eq!(join(&named, ReceiverRole::Netgtw, "worker-9").await, Some(Code::Unauthorized));
}

#[tokio::test]
async fn bad_input_is_refused_by_name_and_lists_are_paged() {
    let up = up().await;
    let operator = transport(&up, Some(&key(&up, Role::Operator, "").await));
    for (method, path, body, named) in [
        (Method::POST, "/v1/sandboxes", json!({ "prots": [] }), "prots"),
        (Method::POST, "/v1/sandboxes", json!({ "id": "no.dots" }), "no.dots"),
        (Method::POST, "/v1/sandboxes", json!({ "ports": [{ "port": 49983 }] }), "reserved"),
        (Method::POST, "/v1/sandboxes", json!({ "ports": [{ "port": 80, "protocol": "tcp" }] }), "protocol"),
        (Method::POST, "/v1/sandboxes", json!({ "spec": { "x": "y".repeat(2 << 20) } }), "--max-body"),
        (Method::POST, "/v1/sandboxes/demo/tokens", json!({ "ttl": "31days" }), "30days"),
        (Method::PUT, "/v1/policy", json!({ "forbiden_ports": [22] }), "forbiden_ports"),
        (Method::PUT, "/v1/webhook", json!({ "url": "http://192.0.2.1/" }), "https://"),
    ] {
        let refusal = operator.call::<Value>(method, path, Some(&body), PATIENCE).await.unwrap_err();
        assert!(refusal.code() == Some(Code::BadRequest) && refusal.to_string().contains(named), "{path}: {refusal}");
    }

    for _ in 0..3 {
        up.operator.create_token(&"demo".parse().unwrap(), &NewToken::default()).await.unwrap();
    }
    let (mut sizes, mut after) = (Vec::new(), json!(""));
    while let Some(cursor) = after.as_str() {
        let path = format!("/v1/sandboxes/demo/tokens?limit=2&after={cursor}");
        let page: Value = operator.call(Method::GET, &path, None::<&()>, PATIENCE).await.unwrap();
        sizes.push(page["items"].as_array().unwrap().len());
        after = page["next"].clone();
    }
    assert_eq!(sizes, [2, 2, 1]);
}
