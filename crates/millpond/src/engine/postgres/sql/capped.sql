-- Finding a lease by its message's id, and extending a lease within caps on its length and its renewals.

-- Returns a message, with the receipt of its lease if it has one.
create or replace function _call_holding(queue text, id text) returns setof _message language plpgsql as $$
declare
    q queues := _existing(queue);
    shown _message;
    m messages := _job_by_id(q, id);
begin
    if m.state <> 'remembered' then
        shown := _show(q, m);
        -- The row's position is only a shortcut, so any will do if the row has gone meanwhile.
        shown.receipt := _receipt(m.identity, m.token,
            coalesce((select ctid from messages where identity = m.identity and queue_id = q.id), '(0,1)'));
        return next shown;
    end if;
end $$;

-- Extends a lease within caps, as the core's `CappedExtension` describes. `remaining` is how long the lease then has
-- left, or null for a renewal that is at a cap.
create or replace function _call_extend_capped(lock_timeout_ms integer, queue text, receipt text, more bigint,
    from_now bigint, longest bigint, gap bigint, is_renewal boolean, most bigint, out outcome text,
    out remaining bigint)
language plpgsql as $$
declare
    q queues := _queue(queue);
    now bigint;
    m record;
    granted bigint;
    ceiling bigint;
    wanted bigint;
begin
    perform _set_lock_timeout(lock_timeout_ms);
    outcome := (_settle(q, array[receipt], false, 'lock', null, null, null, false, true)).outcomes[1];
    if outcome <> 'ok' then
        return;
    end if;
    now := _now();
    select ctid as row, at - greatest(leased_at - now, 0) as at, _attempt_start(messages, now) leased_at, lease_length,
        extensions, _limit(timeout, q.timeout) timeout
    into m from messages where identity = left(receipt, 32)::uuid and queue_id = q.id;
    granted := greatest(_after(m.leased_at, m.lease_length), m.at);
    ceiling := greatest(_after(m.leased_at, longest), granted);
    wanted := case when more is null then _after(now, from_now) else _after(granted, more) end;
    if is_renewal and (m.extensions >= most or (wanted > ceiling and granted = ceiling)) then
        return;
    end if;
    granted := least(greatest(wanted, case when not is_renewal then granted end), ceiling);
    update messages set extensions = m.extensions + is_renewal::integer, first_end = null, leased_at = m.leased_at,
        lease_length = nullif(granted, _never()) - m.leased_at,
        at = greatest(now, least(granted, _after(now, gap), _after(m.leased_at, m.timeout)))
    where ctid = m.row returning at - now into remaining;
    perform _note_change(q.id);
end $$;
