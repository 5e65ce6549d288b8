//! Where a request's credential is, and how it is taken out, so that none reaches a sandbox.

use std::borrow::Cow;

use hatchway_api::guest::socket::TOKEN_PROTOCOL;
use hatchway_api::{Digest, headers};
use hatchway_policy::{Purpose, capability};
use http::header::{COOKIE, SEC_WEBSOCKET_PROTOCOL};
use http::request::Parts;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;

use crate::refusal::Refusal;
use crate::target::{Target, single, words};

/// Of SHA-256. Less than this, as a token is, costs no more to hash than to remember.
const TWO_BLOCKS: usize = 128;

pub enum Credential<'a> {
    Header(&'a str),
    Link(&'a str),
    Cookie(&'a str),
    /// A file's URL, which control has found to be signed with this token.
    Signed(Digest),
    None,
}

impl<'a> Credential<'a> {
    /// Links and cookies are for a service port under its own host name. A bare domain is one origin for every sandbox.
    pub fn of(head: &'a Parts, target: &Target<'_>) -> Result<Self, Refusal> {
        let header =
            |name| Ok::<_, Refusal>(single(&head.headers, &name)?.filter(|text| !text.is_empty()).map(Self::Header));
        if let Some(credential) = header(headers::TOKEN)? {
            return Ok(credential);
        }
        let found = match target.purpose {
            Purpose::Control { .. } => {
                header(headers::E2B_ACCESS_TOKEN)?.or_else(|| subprotocol(head).map(Self::Header))
            }
            Purpose::ServicePort { .. } if !target.has_own_host => header(headers::E2B_TRAFFIC_TOKEN)?,
            Purpose::ServicePort { .. } => header(headers::E2B_TRAFFIC_TOKEN)?
                .or_else(|| link_token(head.uri.query()?).map(Self::Link))
                .or_else(|| cookie_token(head).map(Self::Cookie)),
        };
        Ok(found.unwrap_or(Self::None))
    }
}

/// Saves hashing a capability again when a connection repeats it. It saves no lookup and no check.
#[derive(Default)]
pub struct LastCredential(Mutex<Option<(Box<[u8]>, Digest)>>);

impl LastCredential {
    pub fn digest(&self, text: &[u8]) -> Digest {
        if !(TWO_BLOCKS..=capability::MAX_LENGTH).contains(&text.len()) {
            return Digest::of(text);
        }
        // With no early end: behind a load balancer, the last one was another client's.
        let is_same =
            |last: &[u8]| last.len() == text.len() && last.iter().zip(text).fold(0, |sum, (a, b)| sum | (a ^ b)) == 0;
        match &mut *self.0.lock() {
            Some((last, digest)) if is_same(last) => *digest,
            last => last.insert((text.into(), Digest::of(text))).1,
        }
    }
}

fn subprotocol(head: &Parts) -> Option<&str> {
    words(&head.headers, &SEC_WEBSOCKET_PROTOCOL)
        .find_map(|word| str::from_utf8(word).ok()?.strip_prefix(TOKEN_PROTOCOL))
}

fn link_token(query: &str) -> Option<&str> {
    query.split('&').find_map(|pair| pair.strip_prefix(headers::LINK_PARAMETER)?.strip_prefix('='))
}

fn cookie_token(head: &Parts) -> Option<&str> {
    let pairs = head.headers.get_all(COOKIE).into_iter().flat_map(|field| field.as_bytes().split(|byte| *byte == b';'));
    pairs.filter_map(own_cookie).find_map(|token| str::from_utf8(token).ok())
}

/// The value, if the pair is Hatchway's cookie.
pub fn own_cookie(pair: &[u8]) -> Option<&[u8]> {
    pair.trim_ascii_start()
        .strip_prefix(headers::COOKIE.as_bytes())?
        .trim_ascii_start()
        .strip_prefix(b"=")
        .map(<[u8]>::trim_ascii)
}

/// A `Cookie` field, with the app's own cookies as they were.
pub fn without_cookie(field: &[u8]) -> Cow<'_, [u8]> {
    let pairs = || field.split(|byte| *byte == b';');
    if pairs().all(|pair| own_cookie(pair).is_none()) {
        return field.into();
    }
    pairs().filter(|pair| own_cookie(pair).is_none()).collect::<Vec<_>>().join(&b';').trim_ascii_start().to_vec().into()
}

/// A URL or a request's target without the query parameters in `names`, and with all else byte for byte.
pub fn without_parameters<'a>(url: &'a str, names: &[&str]) -> Cow<'a, str> {
    let is_named = |pair: &str| {
        let name = percent_decode_str(pair.split('=').next().unwrap_or_default());
        names.iter().any(|own| name.clone().eq(own.bytes()))
    };
    match url.split_once('?').filter(|(_, query)| query.split('&').any(is_named)) {
        None => url.into(),
        Some((path, query)) => match query.split('&').filter(|pair| !is_named(pair)).collect::<Vec<_>>() {
            rest if rest.is_empty() => path.into(),
            rest => format!("{path}?{}", rest.join("&")).into(),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hatchways_own_parameter_and_cookie_are_taken_out() {
        let without = |url| without_parameters(url, &[headers::LINK_PARAMETER]);
        assert_eq!(without("/a%2Fb?x=%20&hatchway_token=t&x=+&y&hatchway%5Ftoken=u"), "/a%2Fb?x=%20&x=+&y");
        assert_eq!(without("/?hatchway_token=t"), "/");
        assert_eq!(without("/?my_hatchway_token=t&&"), "/?my_hatchway_token=t&&");
        assert_eq!(&*without_cookie(b"__Host-hatchway=t; a=1;b=\"2\"; __Host-hatchway=u"), b"a=1;b=\"2\"");
        assert_eq!(&*without_cookie(b"__Host-hatchway2=t;  a"), b"__Host-hatchway2=t;  a");
    }
}
