//! A token of a command's own, for as long as the command runs.

use std::time::Duration;

use anyhow::Result;
use hatchway_api::token::NewToken;
use hatchway_client::{Client, Sandbox};
use hatchway_policy::{Access, SandboxId};

use crate::connect;

/// What is left of it if the command is killed.
const LIFE: Duration = Duration::from_secs(900);

pub fn allowing(access: Access) -> NewToken {
    NewToken { ports: Some(Vec::new()), access: Some(vec![access]), ..NewToken::default() }
}

pub async fn with<T>(
    client: &Client,
    id: SandboxId,
    scope: NewToken,
    work: impl AsyncFnOnce(Sandbox) -> Result<T>,
) -> Result<T> {
    let (proxies, policy) = tokio::try_join!(connect::proxies(client), async { Ok(client.policy().await?) })?;
    let life = LIFE.min(policy.longest_token_life);
    let issued = client.create_token(&id, &NewToken { ttl: Some(life), ..scope }).await?;
    let extending = async {
        loop {
            tokio::time::sleep(life / 5).await;
            _ = client.extend_token(&issued.about.id, life).await;
        }
    };
    let done = tokio::select! {
        done = work(Sandbox::new(proxies, id, &issued.token)?) => done,
        never = extending => never,
    };
    _ = tokio::time::timeout(Duration::from_secs(1), client.revoke_token(&issued.about.id)).await;
    done
}
