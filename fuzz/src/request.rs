//! A client's request: its host name, and its cookies and query.

use hatchway_policy::SandboxId;
use hatchway_policy::exposure::OwnOrigin;
use hatchway_policy::purpose::CONTROL_PORT;
use hatchway_proxy::parsers::{self, Client, Credential, Onward, Target};
use http::request::Parts;

const DOMAIN: &str = "sb.test";

fn parse(bytes: &[u8]) -> Option<Parts> {
    let mut fields = [httparse::EMPTY_HEADER; 128];
    let mut head = httparse::Request::new(&mut fields);
    head.parse(bytes).ok().filter(httparse::Status::is_complete)?;
    let request = http::Request::builder().method(head.method?).uri(head.path?);
    let request = head.headers.iter().fold(request, |request, field| request.header(field.name, field.value));
    Some(request.body(()).ok()?.into_parts().0)
}

fn aim(head: &Parts) -> Option<(&str, Target<'_>)> {
    let host = parsers::host(head).ok()?;
    Some((host, Target::of(head, host, DOMAIN).ok()??))
}

/// A sandbox's port has one name, but for case, a final dot and the proxy's own port.
pub fn host(input: &[u8]) -> bool {
    let Some(head) = parse(input) else { return false };
    let Some((host, target)) = aim(&head) else { return false };
    assert_eq!(target.sandbox.parse::<SandboxId>().unwrap().as_str(), target.sandbox);
    if target.has_own_host {
        let name = format!("{}-{}.{DOMAIN}", target.purpose.port().unwrap_or(CONTROL_PORT), target.sandbox);
        let host = host.to_ascii_lowercase();
        let rest = host.strip_prefix(&name).unwrap();
        let rest = rest.strip_prefix('.').unwrap_or(rest);
        assert!(rest.is_empty() || rest.strip_prefix(':').unwrap().bytes().all(|byte| byte.is_ascii_digit()));
    }
    true
}

/// What goes to the app is one head, in which Hatchway itself would find no credential.
pub fn credential(input: &[u8]) -> bool {
    let Some(head) = parse(input) else { return false };
    let Some((host, target)) = aim(&head) else { return false };
    if Credential::of(&head, &target).is_err() || target.purpose.port().is_none() {
        return false;
    }
    let client = Client { address: "192.0.2.1".into(), is_plain: false, is_load_balancer: false, is_local: false };
    let own = OwnOrigin { host, is_plain: false };
    let sent = Onward { head: &head, own, client: &client, purpose: target.purpose, localhost: None }.http1(Some(0));
    assert_eq!(sent.windows(4).position(|bytes| bytes == b"\r\n\r\n"), Some(sent.len() - 4));
    let Some(seen) = parse(&sent) else { return false };
    assert!(matches!(Credential::of(&seen, &target), Ok(Credential::None)));
    assert!(seen.headers.keys().all(|name| !name.as_str().starts_with("hatchway-")));
    assert!(seen.headers.get_all("x-forwarded-for").iter().eq(["192.0.2.1"]));
    assert!(!seen.headers.contains_key("transfer-encoding"));
    true
}

pub fn heads() -> Vec<Vec<u8>> {
    [
        "GET /a%2Fb?x=1&hatchway_token=t&y HTTP/1.1|Host: 80-My-App.sb.test.:8443|Referer: https://a/?hatchway_token=t",
        "POST / HTTP/1.1|Host: 80-a.sb.test|Cookie: a=1; __Host-hatchway=t; b=2|X-Forwarded-For: x|Connection: te, a",
        "GET / HTTP/1.1|Host: [::1]:443|Hatchway-Sandbox: a|Hatchway-Port: 8000|Hatchway-Token: t|TE: trailers",
        "GET https://1-a.sb.test/ HTTP/1.1|Host: 1-a.sb.test|Upgrade: websocket|Connection: Upgrade|Origin: null",
        "GET / HTTP/1.1|Host: sb.test|E2b-Sandbox-Id: a|E2b-Sandbox-Port: 80|E2B-Traffic-Access-Token: t",
    ]
    .map(|head| format!("{head}||").replace('|', "\r\n").into())
    .into()
}
