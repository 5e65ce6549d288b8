//! Links, cookies, listed sites and public ports, with the requests that a browser would make.

use hatchway_api::sandbox::{Action, NewSandbox};
use hatchway_api::token::NewToken;
use hatchway_policy::exposure::AppHost;
use hatchway_policy::route::State;
use hatchway_testkit::web::{BOTH, Reply, Visitor, close_code, echo, full};
use hatchway_testkit::{App, Up, until};
use http::Version;

use crate::{at_once, up, up_with};

const SITE: &str = "https://app.example";
const NAVIGATION: [(&str, &str); 3] =
    [("accept", "text/html"), ("sec-fetch-mode", "navigate"), ("sec-fetch-site", "cross-site")];

/// With no credential but what is in `path` and `fields`.
async fn ask(visitor: &Visitor, version: Version, method: &str, path: &str, fields: &[(&str, &str)]) -> Reply {
    let mut connection = visitor.holding("").connect(version).await;
    let request =
        fields.iter().fold(connection.request(method, path), |request, (name, value)| request.header(*name, *value));
    connection.exchange(request, full("")).await.unwrap()
}

fn seen(reply: &Reply, name: &str) -> Vec<String> {
    let fields = reply.json()["fields"].as_array().unwrap().clone();
    fields.iter().filter(|field| field[0] == name).map(|field| field[1].as_str().unwrap().into()).collect()
}

fn all<'a>(reply: &'a Reply, name: &str) -> Vec<&'a str> {
    reply.headers.get_all(name).iter().map(|value| value.to_str().unwrap()).collect()
}

async fn link(up: &Up, app: &App) -> String {
    let url = up.json(&["url", app.id.as_str(), &app.port.to_string()]).await;
    url["url"].as_str().unwrap().split_once("?hatchway_token=").unwrap().1.into()
}

async fn listing(up: &Up, id: &str) -> App {
    up.app_with(id, NewSandbox { origins: vec![SITE.parse().unwrap()], ..NewSandbox::default() }).await
}

#[tokio::test]
async fn a_link_becomes_a_cookie_on_the_same_host_whatever_its_path_and_the_app_sees_neither() {
    let up = up().await;
    let app = up.app("linked").await;
    let (visitor, token) = (&app.visitor, link(&up, &app).await);
    for version in BOTH {
        for path in
            ["/a%2Fb", "//evil.example/", "/\\evil.example", "///evil.example", "/@evil.example", "/..//evil.example"]
        {
            let redeemed =
                ask(visitor, version, "GET", &format!("{path}?x=+&hatchway_token={token}&y"), &NAVIGATION).await;
            assert_eq!(
                (redeemed.status.as_u16(), redeemed.header("location")),
                (303, &*format!("//{}{path}?x=+&y", visitor.host))
            );
            assert_eq!(
                redeemed.header("set-cookie"),
                format!("__Host-hatchway={token}; Path=/; Secure; HttpOnly; SameSite=None; Partitioned")
            );
        }
    }
    let request = format!(
        "GET /?hatchway_token={token} HTTP/1.1\r\nHost: {}:@evil.example\r\nAccept: text/html\r\n\r\n",
        visitor.host
    );
    assert!(visitor.bare(request.as_bytes()).await.0.starts_with("HTTP/1.1 400"));
    assert_eq!(app.tally().await.requests, 0);

    for version in BOTH {
        let (cookie, referer) = (
            format!("a=1; __Host-hatchway={token}; b=2"),
            format!("https://{}/p?hatchway_token={token}", visitor.host),
        );
        let fields =
            [("cookie", &*cookie), ("referer", &referer), ("x-access-token", &token), ("x-access-token", "the app's")];
        for path in ["/inspect?k".into(), format!("/inspect?hatchway_token={token}&k")] {
            let reply = ask(visitor, version, "GET", &path, &fields).await;
            assert_eq!(
                (reply.json()["target"].as_str(), seen(&reply, "cookie")),
                (Some("/inspect?k"), vec!["a=1; b=2".into()])
            );
            assert!(!reply.text().contains(&token) && reply.text().contains("the app's"), "{}", reply.text());
            assert_eq!(reply.header("content-security-policy"), "frame-ancestors 'self'");
        }
    }
    let mut socket = visitor.holding("").try_websocket(&format!("/echo?hatchway_token={token}")).await.unwrap();
    echo(&mut socket, "upgraded, and not redirected").await.unwrap();
}

#[tokio::test]
async fn a_link_or_a_cookie_is_good_for_one_port_under_its_own_name_and_never_for_a_sibling() {
    let up = up().await;
    let app = listing(&up, "narrow").await;
    let (visitor, token) = (&app.visitor, link(&up, &app).await);
    let with_access =
        NewToken { access: Some(vec![hatchway_policy::Access::Exec]), ..NewToken::for_link(app.port, None) };
    let with_access = up.operator.create_token(&app.id, &with_access).await.unwrap().token;
    for (visitor, token) in
        [(visitor, &*visitor.credential), (visitor, with_access.expose()), (&visitor.to_port(app.second_port), &token)]
    {
        let refused = ask(visitor, Version::HTTP_2, "GET", &format!("/?hatchway_token={token}"), &NAVIGATION).await;
        assert_eq!((refused.outcome(), refused.header("set-cookie")), ((403, "forbidden"), ""));
        let cookie = format!("__Host-hatchway={token}");
        assert_eq!(
            ask(visitor, Version::HTTP_2, "GET", "/", &[("cookie", &cookie)]).await.outcome(),
            (403, "forbidden")
        );
    }
    let (mut bare, port, cookie) = (visitor.clone(), app.port.to_string(), format!("__Host-hatchway={token}"));
    bare.host.clone_from(&up.running.domain);
    let named = [("hatchway-sandbox", "narrow"), ("hatchway-port", &port), ("cookie", &cookie)];
    assert_eq!(ask(&bare, Version::HTTP_2, "GET", &format!("/?hatchway_token={token}"), &named).await.status, 401);

    let sibling = format!("https://80-other.{}", up.running.domain);
    let from = async |origin| {
        ask(
            visitor,
            Version::HTTP_2,
            "POST",
            "/",
            &[("cookie", &cookie), ("origin", origin), ("sec-fetch-site", "same-site")],
        )
        .await
    };
    assert_eq!((from(&sibling).await.outcome(), app.tally().await.requests), ((403, "forbidden"), 0));
    let listed = from(SITE).await;
    assert_eq!([listed.text(), listed.header("access-control-allow-origin")], ["narrow", SITE]);
    assert_eq!(listed.header("content-security-policy"), format!("frame-ancestors 'self' {SITE}"));
}

#[tokio::test]
async fn a_listed_site_is_given_its_preflight_and_may_read_errors_and_the_apps_own_cors_is_not_doubled() {
    let up = up().await;
    let app = listing(&up, "shared").await;
    app.act(Action::Pause).await;
    let preflight = async |origin| {
        let fields = [
            ("origin", origin),
            ("access-control-request-method", "PUT"),
            ("access-control-request-headers", "hatchway-token"),
        ];
        ask(&app.visitor, Version::HTTP_2, "OPTIONS", "/", &fields).await
    };
    let allowed = preflight(SITE).await;
    let answers = ["origin", "methods", "headers"].map(|what| allowed.header(&format!("access-control-allow-{what}")));
    assert_eq!((allowed.status.as_u16(), answers), (204, [SITE, "PUT", "hatchway-token"]));
    let refused = preflight("https://other.example").await;
    assert_eq!((refused.status.as_u16(), refused.header("access-control-allow-origin")), (401, ""));
    assert_eq!(app.show().await.state, State::Paused);

    let error =
        ask(&app.visitor, Version::HTTP_2, "GET", "/", &[("origin", SITE), ("cookie", "__Host-hatchway=expired")])
            .await;
    assert_eq!((error.status.as_u16(), error.header("access-control-allow-origin")), (401, SITE));
    assert!(error.header("access-control-expose-headers").contains("hatchway-error"));
    let (path, own) =
        (format!("/say?hatchway_token={}", link(&up, &app).await), "HTTP/1.1 204 OK|Access-Control-Allow-Origin: *||");
    let answered = ask(&app.visitor, Version::HTTP_2, "GET", &path, &[("origin", SITE), ("x-say", own)]).await;
    assert_eq!((all(&answered, "access-control-allow-origin"), app.tally().await.requests), (vec!["*"], 1));
}

#[tokio::test]
async fn an_app_can_spoil_no_cookie_of_hatchways_or_of_its_siblings() {
    let up = up().await;
    let app = listing(&up, "confined").await;
    let path = format!("/say?hatchway_token={}", link(&up, &app).await);
    let say = async |fields: &str| {
        ask(&app.visitor, Version::HTTP_2, "GET", &path, &[("x-say", &format!("HTTP/1.1 204 OK|{fields}||"))]).await
    };
    let cookies = "Set-Cookie: a=1; Path=/|Set-Cookie: b=2; DOMAIN = hatchway.localhost; Secure|Set-Cookie: __Host-hatchway =x|Set-Cookie: =__Host-hatchway=x";
    assert_eq!(all(&say(cookies).await, "set-cookie"), ["a=1; Path=/", "b=2; Secure"]);
    for (asked, left) in
        [(r#""cookies""#, ""), (r#""cache", "cookies""#, r#""cache""#), (r#""*""#, r#""cache", "storage""#)]
    {
        assert_eq!(say(&format!("Clear-Site-Data: {asked}")).await.header("clear-site-data"), left);
    }
    assert_eq!(say("X-Frame-Options: DENY").await.header("content-security-policy"), "frame-ancestors 'none'");
}

#[tokio::test]
async fn a_public_port_needs_nothing_follows_its_execution_and_closes_when_it_is_made_private() {
    let up = up().await;
    let app = up.app("open").await;
    let (anyone, port) = (app.visitor.holding(""), app.port.to_string());
    assert_eq!(anyone.get("/").await.outcome(), (401, "unauthorized"));
    let closings: [&[&str]; 2] =
        [&["sandbox", "update", "open", "--private"], &["policy", "set", "--forbid-public", "true"]];
    for closing in closings {
        up.say(&["sandbox", "update", "open", "--public", &port]).await;
        until("it is public", async || anyone.get("/").await.status == 200).await;
        let (mut strangers, mut holders) = (anyone.websocket().await, app.visitor.websocket().await);
        let admitted = async || {
            up.metric(app.show().await.worker.unwrap().as_str(), "hatchway_admissions_total", &["gateway", "admit"])
                .await
        };
        let generation = app.act(Action::Move).await.generation;
        echo(&mut strangers, "moved").await.unwrap();
        let before = admitted().await;
        assert_eq!((anyone.get("/").await.generation(), admitted().await > before), (generation, true));
        assert_eq!(ask(&anyone, Version::HTTP_2, "GET", "/", &[("cookie", "__Host-hatchway=stale")]).await.status, 200);
        assert_eq!(anyone.to_port(app.second_port).get("/").await.status, 401);
        assert_eq!(anyone.to_port(49983).get("/health").await.status, 401);

        up.say(closing).await;
        assert_eq!(at_once(close_code(&mut strangers)).await, Some(1008));
        assert_eq!(anyone.get("/").await.outcome(), (401, "unauthorized"));
        echo(&mut holders, "undisturbed").await.unwrap();
    }
    let refused = up.run(&["sandbox", "create", "--public", "80"]).await;
    assert!(String::from_utf8(refused.stderr).unwrap().contains("forbids public"));
}

#[tokio::test]
async fn an_app_that_is_told_it_is_on_localhost_has_its_redirects_mapped_back() {
    let up = up().await;
    let app = up.app_with("local", NewSandbox { host: AppHost::Localhost, ..NewSandbox::default() }).await;
    let (own, local) = (format!("https://{}", app.visitor.host), format!("http://localhost:{}", app.port));
    let token = format!("?hatchway_token={}", link(&up, &app).await);
    for (origin, told) in [(&*own, &*local), (SITE, SITE)] {
        let fields = [("origin", origin), ("referer", &format!("{origin}/page")), ("x-forwarded-host", "forged")];
        let reply = ask(&app.visitor, Version::HTTP_2, "GET", &format!("/inspect{token}"), &fields).await;
        let names = ["host", "origin", "referer", "x-forwarded-host"];
        assert_eq!(names.map(|name| seen(&reply, name).concat()), [&local[7..], told, &format!("{told}/page"), ""]);
    }
    for (location, mapped) in
        [(format!("{local}/next?a"), format!("{own}/next?a")), (format!("{local}0/"), format!("{local}0/"))]
    {
        let say = format!("HTTP/1.1 302 Found|Location: {location}|Content-Length: 0||");
        assert_eq!(
            ask(&app.visitor, Version::HTTP_11, "GET", &format!("/say{token}"), &[("x-say", &say)])
                .await
                .header("location"),
            mapped
        );
    }
}

#[tokio::test]
async fn forwarded_headers_are_believed_only_from_a_listed_load_balancer() {
    for (listed, told) in [
        ("10.0.0.0/8", ["127.0.0.1", "https", ""]),
        ("10.0.0.0/8, 127.0.0.1", ["192.0.2.1, 127.0.0.1", "http", "for=a"]),
    ] {
        let up = up_with(&[("LOAD_BALANCER", listed)]).await;
        let app = up.app("balanced").await;
        let fields = [("x-forwarded-for", "192.0.2.1"), ("x-forwarded-proto", "http"), ("forwarded", "for=a")];
        let reply = ask(
            &app.visitor,
            Version::HTTP_11,
            "GET",
            &format!("/inspect?hatchway_token={}", link(&up, &app).await),
            &fields,
        )
        .await;
        assert_eq!(fields.map(|(name, _)| seen(&reply, name).join("|")), told);
    }
}
