//! API keys, access tokens and join tokens. Only their digests are stored.

use anyhow::Result;
use hatchway_api::Digest;
use hatchway_api::operator::ApiKey;
use hatchway_api::peer::ReceiverRole;
use hatchway_api::token::Token;
use hatchway_policy::{Name, Sandbox, SandboxId, Time, Uid};
use serde::{Deserialize, Serialize};

use super::{Db, Tx, json};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TokenRow {
    pub about: Token,
    pub digest: Digest,
    pub sandbox: Sandbox,
    /// The key that made it, and that it dies with.
    pub api_key: Uid,
    /// What it is derived from, if it is.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub salt: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JoinTokenRow {
    pub role: ReceiverRole,
    pub name: Option<Name>,
    pub expires: Time,
    /// The key that made it, and that it dies with.
    pub api_key: Uid,
}

impl Db {
    pub async fn api_key(&mut self, digest: Digest) -> Result<Option<ApiKey>> {
        self.doc(sql!("SELECT doc FROM api_keys WHERE digest = $1", digest)).await
    }

    pub async fn api_key_by_id(&mut self, id: &Uid) -> Result<Option<ApiKey>> {
        self.doc(sql!("SELECT doc FROM api_keys WHERE id = $1", id)).await
    }

    pub async fn api_keys(&mut self, after: &str, limit: u64) -> Result<Vec<ApiKey>> {
        self.docs(sql!("SELECT doc FROM api_keys WHERE id > $1 ORDER BY id LIMIT $2", after, limit)).await
    }

    pub async fn token(&mut self, digest: Digest) -> Result<Option<TokenRow>> {
        self.doc(sql!("SELECT doc FROM tokens WHERE digest = $1", digest)).await
    }

    pub async fn token_by_id(&mut self, id: &Uid) -> Result<Option<TokenRow>> {
        self.doc(sql!("SELECT doc FROM tokens WHERE id = $1", id)).await
    }

    /// Those that have not expired.
    pub async fn tokens(&mut self, sandbox: &SandboxId, after: &str, limit: u64, now: Time) -> Result<Vec<TokenRow>> {
        let query = sql!(
            "SELECT doc FROM tokens WHERE sandbox = $1 AND id > $2 AND expires > $3 ORDER BY id LIMIT $4",
            sandbox,
            after,
            now,
            limit,
        );
        self.docs(query).await
    }

    /// Those that have not expired and whose ids begin with `prefix`: one sandbox's, or any's.
    pub async fn tokens_beginning(
        &mut self,
        sandbox: Option<&SandboxId>,
        prefix: &str,
        limit: u64,
        now: Time,
    ) -> Result<Vec<TokenRow>> {
        let end = format!("{prefix}z");
        self.docs(match sandbox {
            None => sql!(
                "SELECT doc FROM tokens WHERE id > $1 AND id < $2 AND expires > $3 LIMIT $4",
                prefix,
                end,
                now,
                limit
            ),
            Some(sandbox) => sql!(
                "SELECT doc FROM tokens WHERE sandbox = $5 AND id > $1 AND id < $2 AND expires > $3 LIMIT $4",
                prefix,
                end,
                now,
                limit,
                sandbox,
            ),
        })
        .await
    }

    pub async fn tokens_made_by(&mut self, api_key: &Uid) -> Result<Vec<TokenRow>> {
        self.docs(sql!("SELECT doc FROM tokens WHERE api_key = $1", api_key)).await
    }

    pub async fn join_token(&mut self, digest: Digest) -> Result<Option<JoinTokenRow>> {
        self.doc(sql!("SELECT doc FROM join_tokens WHERE digest = $1", digest)).await
    }
}

impl Tx<'_> {
    pub async fn add_api_key(&mut self, key: &ApiKey, digest: Digest) -> Result<()> {
        self.run(sql!("INSERT INTO api_keys VALUES ($1, $2, $3)", key.id, digest, json(key))).await.map(drop)
    }

    pub async fn remove_api_key(&mut self, id: &Uid) -> Result<()> {
        self.run(sql!("DELETE FROM api_keys WHERE id = $1", id)).await.map(drop)
    }

    pub async fn put_token(&mut self, row: &TokenRow) -> Result<()> {
        let query = sql!(
            "INSERT INTO tokens VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (digest) DO UPDATE SET expires = $5, doc = $6",
            row.digest,
            row.about.id,
            row.sandbox.id,
            row.api_key,
            row.about.expires,
            json(row),
        );
        self.run(query).await.map(drop)
    }

    pub async fn remove_token(&mut self, digest: Digest) -> Result<()> {
        self.run(sql!("DELETE FROM tokens WHERE digest = $1", digest)).await.map(drop)
    }

    pub async fn add_join_token(&mut self, digest: Digest, row: &JoinTokenRow) -> Result<()> {
        let name = row.name.as_ref().map_or("", Name::as_str);
        self.run(sql!("INSERT INTO join_tokens VALUES ($1, $2, $3, $4)", digest, name, row.expires, json(row)))
            .await
            .map(drop)
    }

    pub async fn remove_join_tokens_for(&mut self, name: &Name) -> Result<()> {
        self.run(sql!("DELETE FROM join_tokens WHERE name = $1", name)).await.map(drop)
    }

    /// Every API key, token, join token and receiver.
    pub async fn remove_all_credentials(&mut self) -> Result<()> {
        self.run(sql!("DELETE FROM api_keys")).await?;
        self.run(sql!("DELETE FROM tokens")).await?;
        self.run(sql!("DELETE FROM join_tokens")).await?;
        self.run(sql!("DELETE FROM receivers")).await.map(drop)
    }
}
