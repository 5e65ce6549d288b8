//! The signature on control's calls to an orchestrator, in the form of the Standard Webhooks specification.

use std::time::Duration;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hatchway_api::Secret;
use hatchway_api::secret::{WEBHOOK_PREFIX, random};
use hatchway_policy::Time;
use http::{HeaderMap, HeaderName, HeaderValue};

/// Also the idempotency key: repeats of one request carry the same id.
pub const ID: HeaderName = HeaderName::from_static("webhook-id");
const TIMESTAMP: HeaderName = HeaderName::from_static("webhook-timestamp");
const SIGNATURE: HeaderName = HeaderName::from_static("webhook-signature");
const TOLERANCE: Duration = Duration::from_secs(300);

pub fn generate_secret() -> Secret {
    format!("{WEBHOOK_PREFIX}{}", STANDARD.encode(random::<32>())).as_str().into()
}

/// `None` if the secret or the id is not of the right form.
pub fn sign(secret: &Secret, id: &str, body: &[u8], now: Time) -> Option<HeaderMap> {
    let timestamp = now.secs().to_string();
    let signature = STANDARD.encode(hmac::sign(&key(secret)?, &message(id, &timestamp, body)));
    let fields = [(ID, id), (TIMESTAMP, &timestamp), (SIGNATURE, &format!("v1,{signature}"))];
    fields.into_iter().map(|(name, value)| Some((name, HeaderValue::from_str(value).ok()?))).collect()
}

/// Whether control signed this call in the last five minutes.
pub fn verify(secret: &Secret, headers: &HeaderMap, body: &[u8], now: Time) -> bool {
    let check = || {
        let field = |name| headers.get(name)?.to_str().ok();
        let sent = Time::from_secs(field(TIMESTAMP)?.parse().ok()?);
        let signature = STANDARD.decode(field(SIGNATURE)?.strip_prefix("v1,")?).ok()?;
        hmac::verify(&key(secret)?, &message(field(ID)?, field(TIMESTAMP)?, body), &signature).ok()?;
        Some(now.since(sent).max(sent.since(now)) <= TOLERANCE)
    };
    check() == Some(true)
}

fn key(secret: &Secret) -> Option<hmac::Key> {
    Some(hmac::Key::new(hmac::HMAC_SHA256, &STANDARD.decode(secret.expose().strip_prefix(WEBHOOK_PREFIX)?).ok()?))
}

fn message(id: &str, timestamp: &str, body: &[u8]) -> Vec<u8> {
    [id.as_bytes(), timestamp.as_bytes(), body].join(&b'.')
}

#[cfg(test)]
mod tests {
    use hatchway_policy::examples::now;

    use super::*;

    #[test]
    fn only_a_fresh_call_with_its_own_body_and_secret_passes() {
        let secret = generate_secret();
        let headers = sign(&secret, "wake-1", b"{}", now()).unwrap();
        assert!(verify(&secret, &headers, b"{}", now()));
        assert!(!verify(&secret, &headers, b"[]", now()));
        assert!(!verify(&generate_secret(), &headers, b"{}", now()));
        assert!(!verify(&secret, &headers, b"{}", now() + TOLERANCE + Duration::from_secs(1)));
        assert!(!verify(&secret, &HeaderMap::new(), b"{}", now()));
    }
}
