//! Raw TCP, in a WebSocket so that it passes wherever HTTPS does.

use futures_util::FutureExt;
use hatchway_client::websocket::carry;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;

use crate::errand::{Answered, Errand};
use crate::pipe;
use crate::refusal::Refusal;
use crate::switch::Switch;

pub async fn open(errand: &mut Errand<'_>, switch: Switch) -> Result<Answered, Refusal> {
    errand.check(|_, _| ()).await?;
    let opened = errand.journey.open(errand.core).await?;
    let (user, generation) = (&errand.journey.entry, opened.capability.claims().execution.generation);
    let app = pipe::start(errand.core, user.clone(), opened);
    Ok(switch.answer(errand.core, user, generation, |client| {
        carry(client, app).map(|carried| if carried.is_ok() { CloseCode::Normal } else { CloseCode::Restart }).boxed()
    }))
}
