//! A model of control, two workers and a proxy, checked in every reachable state. Each decision in it is a call to the
//! function that the real part calls.
//!
//! A message stays on the network for ever, and may be delivered at any time, any number of times, or never. That is
//! every way of being lost, late, repeated or reordered. A tunnel may also arrive at the wrong worker, as it does when
//! an address is reused.

use std::collections::BTreeSet;
use std::sync::Arc;

use hatchway_policy::admission::ActivationState;
use hatchway_policy::examples::{self, http, now};
use hatchway_policy::grant::{Facts, Grant, Holder};
use hatchway_policy::record::RecordState::{self, Active, Draining, Retired};
use hatchway_policy::record::{Record, Slot};
use hatchway_policy::route::{Route, State};
use hatchway_policy::{Bundle, Execution, OperatorPolicy, Signed, Time};
use stateright::{Checker, HasDiscoveries, Model, Property};

const GENERATIONS: u64 = 3;
const WORKERS: [usize; 2] = [0, 1];

const ONLY_THE_SELECTED: &str = "no request is admitted by an execution other than the one selected";
const NONE_AFTER_RETIREMENT: &str = "no request is admitted after an acknowledged retirement";
const NO_OLDER_ROUTE: &str = "no older route replaces a newer";

/// A check that is taken out, to show that the model would notice.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Without {
    Nothing,
    GenerationCheck,
    RecordOrder,
    RouteOrder,
}

/// An execution. Each is the same activation, registered again, so that only these two fields tell them apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Placed {
    generation: u64,
    worker: usize,
}

/// A record, or a route to one. Its serial is made from the rest, and rises as the feed's position does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct News(Placed, RecordState);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Message {
    Record(News),
    Installed(Placed),
    Route(News),
    Open(Placed),
}

#[derive(Debug, Default, Clone, PartialEq, Eq, Hash)]
struct World {
    issued: u64,
    current: Option<News>,
    pending: Option<Placed>,
    /// Each worker's record, and its floor.
    slots: [(Option<News>, u64); 2],
    cached: Option<News>,
    network: BTreeSet<Message>,
    acknowledged_retirements: BTreeSet<Placed>,
    broken: Option<&'static str>,
    last_generation_served: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Step {
    Register { worker: usize },
    Advance(RecordState),
    Request { capability: Placed },
    Deliver { message: Message, worker: usize },
}

struct Fleet {
    without: Without,
    bundle: Bundle,
    capabilities: Vec<Arc<Signed>>,
}

impl Fleet {
    fn new(without: Without) -> Self {
        let all = (1..=GENERATIONS).flat_map(|generation| WORKERS.map(|worker| Placed { generation, worker }));
        let capabilities = all.map(|placed| {
            let worker = format!("worker-{}", placed.worker).parse().unwrap();
            Arc::new(examples::signed(Execution { worker, ..examples::execution(placed.generation) }, http(80)))
        });
        Self { without, bundle: examples::bundle(), capabilities: capabilities.collect() }
    }

    fn capability(&self, placed: Placed) -> &Arc<Signed> {
        &self.capabilities[(placed.generation as usize - 1) * 2 + placed.worker]
    }

    fn record(&self, News(placed, state): News) -> Record {
        let execution = self.capability(placed).claims().execution.clone();
        Record { execution, ..examples::record(placed.generation * 3 + state as u64, placed.generation, state) }
    }

    fn route(&self, news: News) -> Route {
        let Record { serial, execution, state, .. } = self.record(news);
        let mut route = examples::route(serial, execution.generation);
        route.state = [State::Running, State::Draining, State::Paused][state as usize];
        route.placement.iter_mut().for_each(|placement| placement.execution = execution.clone());
        route.placement.take_if(|_| state == Retired);
        route
    }

    fn slot(&self, world: &World, worker: usize) -> Slot {
        let (held, floor) = world.slots[worker];
        Slot { record: held.map(|news| self.record(news)), floor }
    }

    fn worker_hears(&self, world: &mut World, news @ News(placed, state): News) {
        let update = self.record(news);
        let (slot, _) = self.slot(world, placed.worker).after(&update);
        let (held, floor) = &mut world.slots[placed.worker];
        *floor = slot.floor;
        if slot.record == Some(update) || self.without == Without::RecordOrder {
            *held = Some(news);
        }
        match state {
            Active if *held == Some(news) => _ = world.network.insert(Message::Installed(placed)),
            Retired => _ = world.acknowledged_retirements.insert(placed),
            _ => {}
        }
    }

    fn worker_admits(&self, world: &mut World, selected: Placed, worker: usize) -> Option<()> {
        let (mut slot, News(installed, _)) = (self.slot(world, worker), world.slots[worker].0?);
        if self.without == Without::GenerationCheck {
            slot.record.as_mut()?.execution.generation = selected.generation;
        }
        let valid = self.capability(selected).check(&self.bundle, now()).unwrap();
        let chosen = slot.admit(&valid.claims().execution.sandbox.id, valid).ok()?;
        ActivationState::from(slot.record.as_ref()?).admit(chosen, http(80), &OperatorPolicy::default()).ok()?;

        world.last_generation_served |= selected.generation == GENERATIONS;
        if installed != selected {
            world.broken = Some(ONLY_THE_SELECTED);
        } else if world.acknowledged_retirements.contains(&installed) {
            world.broken = Some(NONE_AFTER_RETIREMENT);
        }
        Some(())
    }

    fn proxy_hears(&self, world: &mut World, news: News) {
        let is_newer = |cached| self.route(news).supersedes(&self.route(cached));
        if world.cached.is_none_or(is_newer) || self.without == Without::RouteOrder {
            let age = |News(placed, state): News| (placed.generation, state);
            if world.cached.replace(news).map(age) > Some(age(news)) {
                world.broken = Some(NO_OLDER_ROUTE);
            }
        }
    }

    fn proxy_sends(&self, world: &mut World, capability: Placed) -> Option<()> {
        let (cached @ News(routed, _), holder) = (world.cached?, Holder::Token { expires: Time::NEVER });
        let (route, policy) = (self.route(cached), OperatorPolicy::default());
        let signed = Some(self.capability(capability).clone());
        let grant = Grant { sandbox: route.sandbox.clone(), holder, capability: signed, authorised: now() };
        grant.admit(http(80), Facts { route: &route, bundle: &self.bundle, policy: &policy, now: now() }).ok()?;
        if capability != routed {
            world.broken = Some(ONLY_THE_SELECTED);
        }
        world.network.insert(Message::Open(capability));
        Some(())
    }
}

impl Model for Fleet {
    type State = World;
    type Action = Step;

    fn init_states(&self) -> Vec<World> {
        vec![World::default()]
    }

    fn actions(&self, world: &World, steps: &mut Vec<Step>) {
        steps.extend(WORKERS.map(|worker| Step::Register { worker }));
        steps.extend([Draining, Retired].map(Step::Advance));
        for &message in &world.network {
            steps.push(Step::Deliver { message, worker: 0 });
            match message {
                Message::Open(_) => steps.push(Step::Deliver { message, worker: 1 }),
                // Control signs for an execution while it runs, and the proxy may hold any that it signed.
                Message::Route(News(capability, Active)) => steps.push(Step::Request { capability }),
                _ => {}
            }
        }
    }

    fn next_state(&self, before: &World, step: Step) -> Option<World> {
        let mut world = before.clone();
        match step {
            Step::Register { worker } if world.issued < GENERATIONS => {
                world.issued += 1;
                let placed = Placed { generation: world.issued, worker };
                let withdrawn = world.pending.replace(placed).map(|withdrawn| News(withdrawn, Retired));
                world.network.extend(withdrawn.into_iter().chain([News(placed, Active)]).map(Message::Record));
            }
            Step::Advance(state) => {
                let News(placed, _) = world.current.filter(|News(_, was)| *was < state)?;
                let news = *world.current.insert(News(placed, state));
                world.network.extend([Message::Record(news), Message::Route(news)]);
            }
            Step::Deliver { message: Message::Installed(placed), .. } if world.pending == Some(placed) => {
                world.pending = None;
                let predecessor = world.current.replace(News(placed, Active));
                world.network.extend(predecessor.map(|News(placed, _)| Message::Record(News(placed, Retired))));
                world.network.insert(Message::Route(News(placed, Active)));
            }
            Step::Deliver { message: Message::Record(news), .. } => self.worker_hears(&mut world, news),
            Step::Deliver { message: Message::Route(news), .. } => self.proxy_hears(&mut world, news),
            Step::Deliver { message: Message::Open(selected), worker } => {
                self.worker_admits(&mut world, selected, worker)?
            }
            Step::Request { capability } => self.proxy_sends(&mut world, capability)?,
            Step::Register { .. } | Step::Deliver { .. } => return None,
        }
        (world != *before).then_some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(ONLY_THE_SELECTED, |_, world: &World| world.broken != Some(ONLY_THE_SELECTED)),
            Property::always(NONE_AFTER_RETIREMENT, |_, world: &World| world.broken != Some(NONE_AFTER_RETIREMENT)),
            Property::always(NO_OLDER_ROUTE, |_, world: &World| world.broken != Some(NO_OLDER_ROUTE)),
            Property::sometimes("the last generation serves a request", |_, world: &World| {
                world.last_generation_served
            }),
        ]
    }
}

#[test]
fn no_order_of_messages_admits_a_wrong_execution_or_installs_an_older_route() {
    let checked = Fleet::new(Without::Nothing).checker().threads(2).spawn_dfs().join();
    checked.assert_properties();
    println!("{} states", checked.unique_state_count());
}

#[test]
fn the_model_finds_the_fault_when_a_check_is_taken_out() {
    for (without, broken) in [
        (Without::GenerationCheck, ONLY_THE_SELECTED),
        (Without::RecordOrder, NONE_AFTER_RETIREMENT),
        (Without::RouteOrder, NO_OLDER_ROUTE),
    ] {
        let checker = Fleet::new(without).checker().finish_when(HasDiscoveries::AnyOf([broken].into()));
        checker.spawn_bfs().join().assert_any_discovery(broken);
    }
}
