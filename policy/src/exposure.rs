//! How a sandbox is shown to the web: which ports need no credential, which sites may use it, and what its app is told.

use serde::{Deserialize, Serialize};

use crate::identity::is_label;
use crate::{OperatorPolicy, Purpose, text, words};

#[derive(Debug, Default, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Exposure {
    pub public: Vec<u16>,
    pub all_public: bool,
    pub origins: Vec<Origin>,
    pub host: AppHost,
}

impl Exposure {
    /// No control operation ever is.
    pub fn is_public(&self, policy: &OperatorPolicy, asked: Purpose) -> bool {
        let named = |port| self.all_public || self.public.contains(&port);
        !policy.forbid_public && asked.port().is_some_and(named)
    }

    pub fn lists(&self, origin: &str) -> bool {
        self.origins.iter().any(|listed| listed.as_str() == origin)
    }

    /// Whether a browser's cookie authorises a request. A sibling sandbox is the same site, so the browser sends it for
    /// that one's pages too. Who may frame the answer is settled by a header on it.
    pub fn honours_cookie(&self, fetch: Fetch<'_>) -> bool {
        let is_known = |origin: &str| fetch.own.is(origin) || self.lists(origin);
        match (fetch.site, fetch.origin) {
            // `none` is the person's own doing, such as a bookmark.
            (Some("same-origin" | "none"), _) => true,
            _ if fetch.is_get && fetch.mode == Some("navigate") => true,
            (_, Some(origin)) => is_known(origin),
            (Some(_), None) => fetch.referer.and_then(origin_of).is_some_and(|origin| self.lists(origin)),
            // A program with a cookie jar, or a browser too old to say more.
            (None, None) => fetch.referer.is_none_or(|referer| origin_of(referer).is_some_and(is_known)),
        }
    }
}

/// What a browser says of where a request comes from. A page can set none of it.
#[derive(Debug, Clone, Copy)]
pub struct Fetch<'a> {
    pub own: OwnOrigin<'a>,
    pub is_get: bool,
    pub origin: Option<&'a str>,
    pub referer: Option<&'a str>,
    /// `Sec-Fetch-Site` and `Sec-Fetch-Mode`.
    pub site: Option<&'a str>,
    pub mode: Option<&'a str>,
}

#[derive(Debug, Clone, Copy)]
pub struct OwnOrigin<'a> {
    pub host: &'a str,
    /// Whether the request came in plain HTTP, which it also does from a load balancer that ends TLS.
    pub is_plain: bool,
}

impl OwnOrigin<'_> {
    pub fn is(self, origin: &str) -> bool {
        let host = origin.strip_prefix("https://").or(origin.strip_prefix("http://").filter(|_| self.is_plain));
        host.is_some_and(|host| host.eq_ignore_ascii_case(self.host))
    }
}

/// A URL's scheme and authority.
pub fn origin_of(url: &str) -> Option<&str> {
    let authority = url.find("://")? + 3;
    url.get(..url[authority..].find(['/', '?', '#']).map_or(url.len(), |end| authority + end))
}

words! {
    /// What the app sees in `Host`.
    #[derive(Default)]
    pub enum AppHost {
        #[default]
        Kept = "kept",
        /// For a dev server that refuses hosts which it does not know.
        Localhost = "localhost",
    }
}

text! {
    /// A site, as a browser writes it in `Origin`.
    pub struct Origin: "an origin (http:// or https://, a host and maybe a port, with no path and no wildcard)", clean_origin
}

fn clean_origin(text: &str) -> Option<String> {
    let text = text.strip_suffix('/').unwrap_or(text).to_ascii_lowercase();
    let (scheme, authority) = text.split_once("://")?;
    let usual = [("http", 80), ("https", 443)].into_iter().find(|(known, _)| *known == scheme)?.1;
    let (host, port) = authority
        .split_once(':')
        .map_or(Some((authority, usual)), |(host, port)| Some((host, port.parse::<u16>().ok()?)))?;
    let port = if port == usual { String::new() } else { format!(":{port}") };
    (host.len() <= 253 && host.split('.').all(|label| is_label(label, 63))).then(|| format!("{scheme}://{host}{port}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_written_as_a_browser_would_or_refused() {
        let clean = |text: &str| text.parse::<Origin>().ok().map(|origin| origin.to_string());
        assert_eq!(clean(" HTTPS://App.Example:443/\n").as_deref(), Some("https://app.example"));
        assert_eq!(clean("http://localhost:3000").as_deref(), Some("http://localhost:3000"));
        for bad in
            ["*", "null", "app.example", "https://*.example", "https://a.example/path", "https://a; script-src *"]
        {
            assert_eq!(clean(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_cookie_is_good_for_its_own_pages_navigations_and_listed_sites_only() {
        let exposure = Exposure { origins: vec!["https://app.example".parse().unwrap()], ..Exposure::default() };
        let (own, sibling, listed) =
            (Some("https://80-a.test"), Some("https://80-b.test"), Some("https://app.example"));
        let (same_site, cross_site) = (Some("same-site"), Some("cross-site"));
        for (is_get, origin, referer, site, mode, honoured) in [
            (false, Some("null"), None, Some("same-origin"), Some("navigate"), true),
            (true, None, sibling, same_site, Some("navigate"), true),
            (true, own, None, None, None, true),
            (false, listed, None, cross_site, Some("cors"), true),
            (true, None, Some("https://app.example/page"), cross_site, Some("no-cors"), true),
            (true, None, None, None, None, true),
            (false, sibling, None, same_site, Some("navigate"), false),
            (false, Some("null"), None, same_site, Some("navigate"), false),
            (true, sibling, listed, same_site, Some("cors"), false),
            (true, sibling, None, None, None, false),
            (true, Some("http://80-a.test"), None, None, None, false),
            (true, None, None, same_site, Some("no-cors"), false),
            (true, None, Some("https://app.example.evil/"), cross_site, Some("no-cors"), false),
            (true, None, sibling, None, None, false),
        ] {
            let fetch =
                Fetch { own: OwnOrigin { host: "80-a.test", is_plain: false }, is_get, origin, referer, site, mode };
            assert_eq!(exposure.honours_cookie(fetch), honoured, "{fetch:?}");
        }
    }
}
