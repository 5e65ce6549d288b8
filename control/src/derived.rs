//! Tokens that control can make again. An E2B SDK signs a file's URL with the token's own text, and asks for the same
//! token each time that it connects.

use anyhow::Result;
use aws_lc_rs::{constant_time, digest, hmac};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use hatchway_api::event::EventKind;
use hatchway_api::internal::{Change, SignedUrl, UrlSigner};
use hatchway_api::secret::{TOKEN_PREFIX, fresh_uid, random, random_hex};
use hatchway_api::token::Token;
use hatchway_api::{Secret, now};
use hatchway_policy::purpose::Scope;
use hatchway_policy::{Access, Sandbox};

use crate::Control;
use crate::auth::Caller;
use crate::store::{Happening, TokenRow, Tx};

/// Its name among the sealed documents.
const SEALED: &str = "derivation";
/// The most tokens that a URL's signature is tried against.
const MOST_TRIED: u64 = 1000;

#[derive(Clone, Copy)]
pub enum Use {
    Control,
    Traffic,
}

impl Use {
    /// Of its tokens' ids.
    fn prefix(self) -> &'static str {
        match self {
            Self::Control => "envd-",
            Self::Traffic => "traffic-",
        }
    }

    fn scope(self) -> Scope {
        match self {
            Self::Control => Scope { ports: Some(Vec::new()), protocols: None, access: Some(Access::ALL.into()) },
            Self::Traffic => Scope { ports: None, protocols: None, access: Some(Vec::new()) },
        }
    }
}

fn derive(key: &[u8; 32], salt: &str) -> Secret {
    Secret::from_bits(TOKEN_PREFIX, hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), salt.as_bytes()).as_ref())
}

/// The caller's one token of this kind for the sandbox, with at least half of the longest life left.
pub async fn token(tx: &mut Tx<'_>, caller: &Caller, sandbox: &Sandbox, kind: Use) -> Result<Secret> {
    let key = match tx.unseal(SEALED).await? {
        Some(key) => key,
        None => {
            let key = random();
            tx.seal(SEALED, &key).await?;
            key
        }
    };
    let life = tx.rules().await?.policy.longest_token_life;
    let known = tx.tokens_beginning(Some(&sandbox.id), kind.prefix(), MOST_TRIED, now()).await?;
    let mut row = match known.into_iter().find(|row| row.api_key == caller.0.id && row.sandbox == *sandbox) {
        Some(row) if row.about.expires > now() + life / 2 => return Ok(derive(&key, &row.salt)),
        Some(row) => {
            tx.publish(|_| Change::TokenExtended(row.digest)).await?;
            tx.note(caller.name(), Happening::new(EventKind::TokenExtended).to(sandbox).about(&row.about.id)).await?;
            row
        }
        None => {
            let (id, salt) = (fresh_uid(kind.prefix()), random_hex(16));
            tx.note(caller.name(), Happening::new(EventKind::TokenCreated).to(sandbox).about(&id)).await?;
            let about = Token { id, sandbox: sandbox.id.clone(), scope: kind.scope(), created: now(), expires: now() };
            TokenRow {
                about,
                digest: derive(&key, &salt).digest(),
                sandbox: sandbox.clone(),
                api_key: caller.0.id.clone(),
                salt,
            }
        }
    };
    row.about.expires = now() + life;
    tx.put_token(&row).await?;
    Ok(derive(&key, &row.salt))
}

impl Control {
    pub async fn signer(&self, SignedUrl { sandbox, access, query }: SignedUrl) -> Result<Option<UrlSigner>> {
        // The signed text is joined with colons, so one in the user's name could move the operation.
        if query.username.contains(':') || query.signature_expiration.is_some_and(|at| at < now().secs() as i64) {
            return Ok(None);
        }
        let mut db = self.store.read().await?;
        let Some(key) = db.unseal(SEALED).await? else { return Ok(None) };
        let expiry = query.signature_expiration.map(|at| format!(":{at}")).unwrap_or_default();
        let has_signed = |row: &TokenRow| {
            let text =
                format!("{}:{access}:{}:{}{expiry}", query.path, query.username, derive(&key, &row.salt).expose());
            let right = format!("v1_{}", STANDARD_NO_PAD.encode(digest::digest(&digest::SHA256, text.as_bytes())));
            constant_time::verify_slices_are_equal(
                right.as_bytes(),
                query.signature.as_deref().unwrap_or_default().as_bytes(),
            )
            .is_ok()
        };
        let known = db.tokens_beginning(sandbox.as_ref(), Use::Control.prefix(), MOST_TRIED, now()).await?;
        Ok(known.into_iter().find(has_signed).map(|row| UrlSigner { token: row.digest, sandbox: row.sandbox.id }))
    }
}
