//! Lets a node join with a token, renew its certificate and be removed. Times are in seconds since 1970.

pub mod liveness;
pub mod roster;
pub mod token_attempts;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use weir_model::{Problems, check_name, ids::NodeName, labels, refusal::Refusal, suggest};
use weir_proto::v1 as pb;

use crate::state::{Identity, Invitation, Revocation, State};

pub const MOST_NODES: usize = 10_000;
const DEFAULT_TOKEN_SECONDS: f64 = 3600.0;
const LONGEST_TOKEN_SECONDS: f64 = 90.0 * 86_400.0;
const REMEMBERED_SECONDS: i64 = 365 * 86_400;
/// This bounds the keys kept for a node whose certificates are issued by hand, each with a new key.
const MOST_KEYS: usize = 64;
const KEY_DIGITS: usize = 64;
const LONGEST_CERTIFICATE_SECONDS: i64 = 10 * 366 * 86_400;

fn taken(name: &str) -> Refusal {
    Refusal::AlreadyExists(format!(
        "a node is called `{name}` already; to replace it, first run `weir node remove {name}`"
    ))
}

pub fn invite(
    state: &mut State,
    request: pb::InviteNodeRequest,
    token_sha256: String,
    now: i64,
) -> Result<Invitation, Refusal> {
    let (pb::InviteNodeRequest { name, site, labels, valid_for_seconds }, mut problems) =
        (request, Problems::default());
    let predecessor = state.access.revocations.iter().rfind(|revocation| revocation.node == name);
    let declared = state.fleet.node(&name).map(|node| &state.fleet.checked.sites[node.site].name);
    let site = [Some(&site), declared, predecessor.map(|old| &old.site)]
        .into_iter()
        .flatten()
        .find(|site| !site.is_empty());
    let site = site.cloned().unwrap_or_default();
    check_name("name", &name, &mut problems);
    if state.nodes.get(&name).is_some_and(|node| node.is_member()) {
        return Err(taken(&name));
    }
    match declared {
        _ if site.is_empty() => {
            problems.add("site", "the fleet does not say which site it is at", "name the site")
        }
        Some(declared) if *declared != site => problems.add(
            "site",
            format!("the fleet has it at {declared}"),
            "leave the site out, or change the fleet",
        ),
        _ => check_name("site", &site, &mut problems),
    }
    roster::check_apart(state, NodeName::of(&name), &site, "choose another", &mut problems);
    labels::check("labels", &labels, &mut problems);
    let seconds = valid_for_seconds.unwrap_or(DEFAULT_TOKEN_SECONDS);
    if !(1.0..=LONGEST_TOKEN_SECONDS).contains(&seconds) {
        problems.add("valid_for_seconds", "a token is valid for 1 s to 90 days", "write it like 1h");
    }
    problems.or(())?;
    let labels = predecessor.filter(|_| labels.is_empty()).map_or(labels, |old| old.labels.clone());
    let invitation = Invitation { token_sha256, site, labels, expires_at: now + seconds.ceil() as i64 };
    let access = Arc::make_mut(&mut state.access);
    access.forget_expired(now);
    access.invitations.insert(name, invitation.clone());
    if access.invitations.len() > MOST_NODES {
        return Err(Refusal::LimitReached(format!("at most {MOST_NODES} tokens may be unused at once")));
    }
    Ok(invitation)
}

/// Warns of an undeclared site. It may be declared later, but more often its name is mistyped.
pub fn doubt_site(state: &State, site: &str) -> Option<String> {
    let known = || state.fleet.message.sites.iter().map(|own| own.name.as_str());
    (known().next().is_some() && known().all(|name| name != site)).then(|| {
        format!("the fleet declares no site `{site}`, so it has no labels; {}", suggest(site, known()))
    })
}

/// Returns the node that `key` may be certified for, and the invitation that this uses up.
pub fn entitled<'a>(
    state: &'a State,
    token_sha256: Option<&str>,
    key: &str,
    now: i64,
) -> Result<(&'a NodeName, Option<&'a Invitation>), Refusal> {
    if state.access.is_revoked(key) {
        return Err(Refusal::Removed(
            "this key is revoked, since its node was removed; join with a new token",
        ));
    }
    // A known key needs no valid token, since the answer to its join may have been lost.
    if let Some((name, _)) = state.nodes.iter().find(|(_, node)| node.identity.enrolled_key == key) {
        return Ok((name, None));
    }
    let Some(token_sha256) = token_sha256 else {
        return Err(Refusal::Denied("no enrolled node has this key; join with a new token".to_owned()));
    };
    let is_it = |(_, invitation): &(&String, &Invitation)| {
        invitation.token_sha256 == token_sha256 && invitation.expires_at > now
    };
    let refused = "the token is unknown, used or expired; make another with `weir node invite`";
    let (name, invitation) =
        state.access.invitations.iter().find(is_it).ok_or_else(|| Refusal::Denied(refused.to_owned()))?;
    match state.nodes.get(name) {
        Some(node) if node.is_member() => Err(taken(name)),
        None if state.nodes.len() >= MOST_NODES => {
            Err(Refusal::Denied(format!("the fleet has its {MOST_NODES} nodes")))
        }
        _ => Ok((NodeName::of(name), Some(invitation))),
    }
}

/// Returns the name and the site to certify.
pub fn enrol(
    state: &mut State,
    token_sha256: Option<&str>,
    key: &str,
    (now, expires_at): (i64, i64),
) -> Result<(NodeName, String), Refusal> {
    let (name, invitation) = entitled(state, token_sha256, key, now)?;
    let (name, invitation) = (name.clone(), invitation.cloned());
    let node = Arc::make_mut(state.nodes.entry(name.clone()).or_default());
    if let Some(Invitation { site, labels, .. }) = invitation {
        node.drained &= !node.identity.removed;
        node.identity = Identity { site, labels, enrolled_key: key.to_owned(), ..Identity::default() };
        Arc::make_mut(&mut state.access).invitations.remove(name.as_str());
    }
    note_key(&mut node.identity, key, expires_at);
    roster::refresh(state, &name);
    Ok((name.clone(), state.nodes[&name].agent.site.clone()))
}

fn note_key(identity: &mut Identity, key: &str, expires_at: i64) {
    let known = identity.keys.entry(key.to_owned()).or_default();
    *known = expires_at.max(*known);
    if let Some((first_to_expire, _)) =
        identity.keys.iter().min_by_key(|(_, expiry)| **expiry).filter(|_| identity.keys.len() > MOST_KEYS)
    {
        identity.keys.remove(&first_to_expire.clone());
    }
}

/// These are the facts that an agent's certificate states.
pub struct Certificate {
    pub key: String,
    pub expires_at: i64,
    /// This is the node's site, if it has joined with a token.
    pub enrolled_at: Option<String>,
}

/// Decides whether an agent that attaches is still a member, and notes its certificate.
pub fn recognise(
    state: &mut State,
    hello: &pb::AgentHello,
    holder: Option<&Certificate>,
) -> Result<(), Refusal> {
    let revocations = &state.access.revocations;
    match holder {
        Some(holder) if state.access.is_revoked(&holder.key) => {
            Err(Refusal::Removed("its node was removed; join with a new token"))
        }
        None if revocations.iter().any(|old| !old.agent_id.is_empty() && old.agent_id == hello.id) => Err(
            Refusal::Removed("its node was removed; to bring the machine back, give it an empty --data-dir"),
        ),
        _ => Ok(()),
    }?;
    let node = Arc::make_mut(state.nodes.entry(hello.name.clone().into()).or_default());
    if node.identity.removed {
        (node.identity, node.drained) = (Identity::default(), false);
    }
    let Some(Certificate { key, expires_at, enrolled_at }) = holder else { return Ok(()) };
    // A store that was restored does not know of later enrolments.
    if let Some(site) =
        enrolled_at.as_ref().filter(|_| node.identity.keys.values().all(|known| known < expires_at))
    {
        (node.identity.site, node.identity.enrolled_key) = (site.clone(), key.clone());
    }
    note_key(&mut node.identity, key, *expires_at);
    Ok(())
}

/// Adds keys that were revoked after this store's backup was made. Each comes with its expiry, if known.
pub fn revoke_keys<'a>(state: &mut State, keys: impl Iterator<Item = (&'a str, Option<i64>)>, now: i64) {
    let known: BTreeSet<String> = state.access.revoked_keys().into_iter().collect();
    let is_news =
        |(key, expiry): &(&str, i64)| key.len() == KEY_DIGITS && *expiry >= now && !known.contains(*key);
    let keys =
        keys.map(|(key, expiry)| (key, expiry.unwrap_or(now + LONGEST_CERTIFICATE_SECONDS))).filter(is_news);
    let keys: BTreeMap<_, _> = keys
        .take(MOST_NODES.saturating_sub(known.len()))
        .map(|(key, expiry)| (key.to_owned(), expiry))
        .collect();
    if let Some(&kept_until) = keys.values().max() {
        Arc::make_mut(&mut state.access).revocations.push(Revocation {
            keys,
            kept_until,
            ..Default::default()
        });
    }
}

/// Removes a node and revokes its keys. It also takes back an unused token for the name.
pub fn revoke(state: &mut State, name: &NodeName, now: i64) {
    let access = Arc::make_mut(&mut state.access);
    access.forget_expired(now);
    access.invitations.remove(name.as_str());
    let Some(node) = state.nodes.get_mut(name).filter(|node| node.is_member()).map(Arc::make_mut) else {
        return;
    };
    let Identity { keys, labels, .. } = node.identity.clone();
    access.revocations.push(Revocation {
        node: name.to_string(),
        kept_until: keys.values().copied().fold(now + REMEMBERED_SECONDS, i64::max),
        keys,
        agent_id: node.agent.id.clone(),
        site: node.agent.site.clone(),
        labels,
    });
    // The next agent with this name counts as a replacement, even on the same disk.
    node.agent.id = "removed".to_owned();
    (node.identity.removed, node.lost, node.drained) = (true, true, true);
    (node.identity.enrolled_key, node.identity.keys) = Default::default();
}
