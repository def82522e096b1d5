import { createHash } from 'node:crypto'
import { POLICY_APPLIES } from '../query'

/** The name of the table and of its NOTIFY channel, and the prefix of its triggers and their functions. */
export const OUTBOX = 'erk_outbox'

/** The trigger on the outbox itself. An outbox without it has not been upgraded. */
export const REPLICA_TRIGGER = `${OUTBOX}_replica`

/** It is named like a table's trigger function, so that `removeOutbox` drops it with them. */
const REPLICA_FUNCTION = `${OUTBOX}_${createHash('sha256').update(REPLICA_TRIGGER).digest('hex').slice(0, 32)}`

/** Selects the outbox's trigger functions from pg_proc. */
export const OUTBOX_FUNCTIONS = `SELECT oid, proowner, proacl FROM pg_proc WHERE proname ~ '^${OUTBOX}_[0-9a-f]{32}$'
    AND pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = to_regclass('${OUTBOX}'))`

/**
 * A publication of all tables includes the outbox, and the publisher's ids mean nothing on a subscriber. So there a
 * replicated row gets a new id, and a replicated DELETE is skipped, since its id may be that of another row. Only a
 * replication worker has no current query.
 */
const REPLICA_BODY = `
      BEGIN
        IF TG_OP = 'INSERT' THEN
          NEW.id := nextval(pg_get_serial_sequence(TG_RELID::regclass::text, 'id'));
        ELSIF TG_OP = 'TRUNCATE' THEN
          EXECUTE format('INSERT INTO %s (tags) VALUES (NULL)', TG_RELID::regclass);
        ELSIF current_query() IS NULL THEN
          RETURN NULL;
        END IF;
        NOTIFY ${OUTBOX};
        RETURN coalesce(NEW, OLD);
      END`

/** A PL/pgSQL block that makes the outbox safe on a logical subscriber. It locks the outbox, the first time only. */
export const PREPARE_FOR_REPLICATION = `DECLARE
    outbox regclass := '${OUTBOX}';
    ids regclass := pg_get_serial_sequence('${OUTBOX}', 'id');
    replica_function text;
  BEGIN
    SELECT relnamespace::regnamespace || '.${REPLICA_FUNCTION}()' INTO replica_function FROM pg_class
    WHERE oid = outbox AND pg_has_role(relowner, 'USAGE') AND NOT EXISTS (
      SELECT FROM pg_trigger WHERE (tgrelid, tgname, tgenabled) = (outbox, '${REPLICA_TRIGGER}', 'R'));
    IF FOUND THEN
      EXECUTE format(
        'CREATE OR REPLACE FUNCTION %s RETURNS trigger LANGUAGE plpgsql '
        'SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS %L',
        replica_function, $body$${REPLICA_BODY}$body$);
      EXECUTE format(
        'DROP TRIGGER IF EXISTS %3$s ON %1$s; DROP TRIGGER IF EXISTS %3$s_truncate ON %1$s; '
        'CREATE TRIGGER %3$s BEFORE INSERT OR UPDATE OR DELETE ON %1$s FOR EACH ROW EXECUTE FUNCTION %2$s; '
        'CREATE TRIGGER %3$s_truncate AFTER TRUNCATE ON %1$s EXECUTE FUNCTION %2$s; '
        'ALTER TABLE %1$s ENABLE REPLICA TRIGGER %3$s, ENABLE REPLICA TRIGGER %3$s_truncate',
        outbox, replica_function, '${REPLICA_TRIGGER}');
      -- Rows that were replicated earlier still have the publisher's ids, which the sequence must not reach.
      PERFORM setval(ids, greatest(max(id), nextval(ids))) FROM ${OUTBOX} HAVING count(*) > 0;
    END IF;
  END;`

/**
 * Selects the grants that the outbox must not have, as (kind, object, owner, grantee):
 *
 * - Any grant on a trigger function. Its holder could put the function on a table of its own, and clear the cache.
 * - What default privileges gave on the table and its sequence. Postgres does not record where a grant came from, so
 *   it counts as a default while the role holds all that the default gives. A relay's SELECT and DELETE stay, and so
 *   do the rights of a role that the triggers run as.
 */
export const UNWANTED_GRANTS = `
    WITH functions AS (${OUTBOX_FUNCTIONS})
    SELECT 'FUNCTION' AS kind, oid::regprocedure::text AS object, proowner AS owner, grantee
    FROM functions, aclexplode(coalesce(proacl, acldefault('f', proowner))) WHERE grantee <> proowner
    UNION
    SELECT 'TABLE', relation.oid::regclass::text, relowner, held.grantee
    FROM pg_class AS relation, LATERAL (
      SELECT grantee, array_agg(DISTINCT privilege_type) AS privileges FROM aclexplode(relacl) GROUP BY grantee
    ) AS held
    WHERE relation.oid IN ('${OUTBOX}'::regclass, pg_get_serial_sequence('${OUTBOX}', 'id')::regclass)
      AND held.grantee NOT IN (SELECT proowner FROM functions UNION SELECT relowner)
      AND held.privileges <> '{DELETE,SELECT}'
      AND EXISTS (
        SELECT FROM pg_default_acl AS defaults, aclexplode(defaclacl) AS given
        WHERE defaclobjtype = relkind AND defaclnamespace IN (0, relnamespace)
          AND given.grantee = held.grantee AND given.grantee <> defaclrole
        GROUP BY defaults.oid HAVING array_agg(privilege_type) <@ held.privileges)`

/** SQL for the name of the role in the column `grantee`. */
export const GRANTEE_NAME = `CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END`

/** A PL/pgSQL block that revokes each grant that a query selects as (kind, object, owner, grantee). */
export const buildRevokeSql = (grants: string) => `DECLARE
    revocation text;
  BEGIN
    FOR revocation IN
      SELECT format('REVOKE ALL ON %s %s FROM %s CASCADE', kind, object, ${GRANTEE_NAME})
      FROM (${grants}) AS grants WHERE pg_has_role(owner, 'USAGE')
    LOOP
      EXECUTE revocation;
    END LOOP;
  END;`

/** Selects every grant on the table. All that a new table has come from default privileges. */
export const TABLE_GRANTS = `
    SELECT DISTINCT 'TABLE' AS kind, '${OUTBOX}' AS object, relowner AS owner, grantee
    FROM pg_class, aclexplode(relacl) WHERE oid = '${OUTBOX}'::regclass AND grantee <> relowner`

/**
 * SQL for whether row security may keep the current role from reading (r) or deleting (d) a row. Postgres hides such
 * rows without an error, so each command needs a permissive policy that is plainly true, and no other restrictive one.
 */
export const ROWS_ARE_HIDDEN = `row_security_active('${OUTBOX}') AND EXISTS (
    SELECT FROM unnest('{r,d}'::"char"[]) AS command, LATERAL (
      SELECT bool_or(polpermissive AND is_true) AND bool_and(polpermissive OR is_true) AS allowed
      FROM pg_policy, LATERAL (SELECT pg_get_expr(polqual, polrelid) = 'true' AS is_true) AS condition
      WHERE polrelid = '${OUTBOX}'::regclass AND ${POLICY_APPLIES}
    ) AS policies WHERE allowed IS NOT TRUE)`

export const GRANT_FIX = `Run GRANT SELECT, DELETE ON ${OUTBOX} TO <the relay's role>`
export const POLICY_FIX =
  `Run CREATE POLICY relay ON ${OUTBOX} TO <the relay's role> USING (true) and drop any restrictive policy, ` +
  `or run ALTER TABLE ${OUTBOX} DISABLE ROW LEVEL SECURITY`
