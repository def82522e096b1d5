import { badOption, listOf, record, storedName } from '../../shared/validate'
import {
  buildRevokeSql,
  OUTBOX,
  OUTBOX_FUNCTIONS,
  PREPARE_FOR_REPLICATION,
  TABLE_GRANTS,
  UNWANTED_GRANTS,
} from './table'

/** For each table, the templates of the tags that a change to a row invalidates: `{ products: ['product:{id}'] }`. */
export type OutboxTables = Record<string, readonly string[]>

/** `{column}`, or `{"column"}` quoted as in SQL. */
const PLACEHOLDER = /\{("(?:[^"]|"")+"|[^{}]+)\}/

/** Makes instances that install or remove the outbox at the same time run one after another. */
const LOCK = `PERFORM pg_advisory_xact_lock(hashtext('${OUTBOX}'));`

/**
 * The body of one table's trigger function, as a pattern for Postgres's format(). Its arguments are 1: the outbox
 * table, 2: the tag expressions for OLD and NEW, and 3: the start of a statement that records the tags of every row.
 *
 * Above READ COMMITTED or under row security, TRUNCATE removes rows that a query cannot see. The trigger then records
 * NULL, which clears the whole cache.
 */
const TRIGGER_BODY = `
      BEGIN
        IF TG_OP <> 'TRUNCATE' THEN
          INSERT INTO %1$s (tags) VALUES (array_remove(ARRAY[%2$s], NULL));
        ELSIF current_setting('transaction_isolation') = 'read committed' AND NOT row_security_active(TG_RELID) THEN
          EXECUTE %3$L || TG_RELID::regclass || ' AS old';
        ELSE
          INSERT INTO %1$s (tags) VALUES (NULL);
        END IF;
        NOTIFY ${OUTBOX};
        RETURN NULL;
      END`

/** Installs row triggers, because statement triggers miss direct writes to a partition and logical replication. */
const buildInstallSql = (tables: string) => `DO $install$
DECLARE
  tables jsonb := $tables$${tables}$tables$;
  outbox text; outbox_schema text; table_name text; templates jsonb; target regclass; bad_column text;
  function_name text; trigger_function text; old_tags text; new_tags text; wanted record; is_virtual boolean;
BEGIN
  ${LOCK}
  IF to_regclass('${OUTBOX}') IS NULL THEN
    CREATE TABLE ${OUTBOX} (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, tags text[]);
    ${buildRevokeSql(TABLE_GRANTS)}
  END IF;
  SELECT relnamespace::regnamespace INTO outbox_schema FROM pg_class WHERE oid = to_regclass('${OUTBOX}');
  outbox := outbox_schema || '.${OUTBOX}';

  FOR table_name, templates IN SELECT * FROM jsonb_each(tables) LOOP
    -- The name is tried as one identifier first, and then as schema.table.
    SELECT oid INTO target FROM pg_class WHERE relkind IN ('r', 'p') AND oid = coalesce(
      to_regclass(quote_ident(table_name)),
      to_regclass(regexp_replace(quote_ident(table_name), '[.]', '"."')));
    IF target IS NULL THEN
      RAISE undefined_table USING MESSAGE = format('there is no table %I', table_name);
    END IF;

    -- A template alternates between literal text and column names, so the even parts are columns.
    FOR bad_column, is_virtual IN
      SELECT part, attgenerated = 'v'
      FROM jsonb_array_elements(templates) AS template,
        jsonb_array_elements_text(template) WITH ORDINALITY AS parts (part, n)
        LEFT JOIN pg_attribute ON attrelid = target AND attnum > 0 AND attname = part::name
      WHERE n % 2 = 0 AND (attname IS NULL OR attgenerated = 'v')
    LOOP
      IF is_virtual THEN
        RAISE feature_not_supported USING MESSAGE = format(
          'column %I of table %s is a virtual generated column, which a trigger cannot read. '
          'Make it STORED, or use the columns that it is made from', bad_column, target);
      END IF;
      RAISE undefined_column USING MESSAGE = format('table %s has no column %I', target, bad_column);
    END LOOP;

    SELECT string_agg(tag, ', ') FILTER (WHERE side = 'OLD'), string_agg(tag, ', ') FILTER (WHERE side = 'NEW')
    INTO old_tags, new_tags
    FROM unnest(ARRAY['OLD', 'NEW']) AS side, jsonb_array_elements(templates) AS template, LATERAL (
      SELECT string_agg(
        CASE n % 2 WHEN 1 THEN quote_literal(part) ELSE format('%s.%I::text COLLATE "C"', side, part) END,
        ' || ' ORDER BY n)
      FROM jsonb_array_elements_text(template) WITH ORDINALITY AS parts (part, n)
    ) AS tags (tag);

    function_name := '${OUTBOX}_' || md5((pg_identify_object('pg_class'::regclass, target, 0)).identity);
    trigger_function := format('%s.%s()', outbox_schema, function_name);
    IF old_tags IS NULL THEN
      EXECUTE format('DROP FUNCTION IF EXISTS %s CASCADE', trigger_function);
      CONTINUE;
    END IF;
    -- The function runs with the installer's rights, so that writers need none on the outbox.
    EXECUTE format(
      'CREATE OR REPLACE FUNCTION %s RETURNS trigger LANGUAGE plpgsql '
      'SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS %L',
      trigger_function,
      format($body$${TRIGGER_BODY}$body$, outbox, old_tags || ', ' || new_tags,
        format('INSERT INTO %s (tags) SELECT DISTINCT array_remove(ARRAY[%s], NULL) FROM ', outbox, old_tags)));

    -- Only missing or disabled triggers are made, since that locks the table. Partitions inherit no TRUNCATE trigger.
    -- A child by INHERITS inherits none at all. Its triggers are named after the parent, since it may be watched too.
    FOR wanted IN
      WITH RECURSIVE watched (relation, name) AS (
        SELECT target, '${OUTBOX}'
        UNION SELECT inhrelid::regclass, function_name
        FROM watched JOIN pg_inherits ON inhparent = relation JOIN pg_class ON oid = inhrelid
        WHERE relkind = 'r' AND NOT relispartition AND relpersistence <> 't'
      )
      SELECT * FROM (
        SELECT relation, name, 'AFTER INSERT OR UPDATE OR DELETE', 'ROW' FROM watched
        UNION SELECT relation, name || '_truncate', 'BEFORE TRUNCATE', 'STATEMENT' FROM watched
        UNION SELECT oid::regclass, '${OUTBOX}_truncate', 'BEFORE TRUNCATE', 'STATEMENT' FROM pg_class
        WHERE relkind IN ('r', 'p') AND oid IN (SELECT relid FROM pg_partition_tree(target))
      ) AS triggers (relation, name, events, level)
      WHERE NOT EXISTS (
        SELECT FROM pg_trigger
        WHERE (tgrelid, tgname, tgfoid, tgenabled) = (relation, name, trigger_function::regprocedure, 'A'))
    LOOP
      EXECUTE format(
        'DROP TRIGGER IF EXISTS %2$s ON %1$s; CREATE TRIGGER %2$s %3$s ON %1$s FOR EACH %4$s EXECUTE FUNCTION %5$s; '
        'ALTER TABLE %1$s ENABLE ALWAYS TRIGGER %2$s',
        wanted.relation, wanted.name, wanted.events, wanted.level, trigger_function);
    END LOOP;
    -- A partition's copy of the row trigger can be disabled by itself.
    FOR wanted IN
      SELECT relid FROM pg_partition_tree(target) JOIN pg_trigger ON tgrelid = relid
      WHERE tgname = '${OUTBOX}' AND tgenabled <> 'A'
    LOOP
      EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER ${OUTBOX}', wanted.relid);
    END LOOP;
  END LOOP;

  ${PREPARE_FOR_REPLICATION}
  ${buildRevokeSql(UNWANTED_GRANTS)}
END
$install$;
`

export const REMOVE_SQL = `DO $remove$
DECLARE
  trigger_function regprocedure;
BEGIN
  ${LOCK}
  FOR trigger_function IN SELECT oid FROM (${OUTBOX_FUNCTIONS}) AS functions LOOP
    EXECUTE format('DROP FUNCTION %s CASCADE', trigger_function);
  END LOOP;
  DROP TABLE IF EXISTS ${OUTBOX};
END
$remove$;
`

/**
 * What `installOutbox` and `removeOutbox` run, each as one SQL statement, for a migration tool.
 *
 * @example
 * const { up, down } = outboxSql({ products: ['product:{id}', 'products'] })
 */
export function outboxSql(tables: OutboxTables): { up: string; down: string } {
  const parsed = Object.entries(record(tables, "The outbox's tables")).map(([table, templates]) => [
    table,
    listOf(parseTemplate)(templates, `The outbox's tags for ${table}`),
  ])
  // The app's text enters the SQL only here. Its dollar signs are escaped, so it cannot close the $tables$ quotes.
  return {
    up: buildInstallSql(JSON.stringify(Object.fromEntries(parsed)).replaceAll('$', '\\u0024')),
    down: REMOVE_SQL,
  }
}

/** Splits `'product:{id}'` into `['product:', 'id', '']`. */
function parseTemplate(value: unknown, name: string): string[] {
  return storedName(value, name)
    .split(PLACEHOLDER)
    .map((part, index) => {
      if (index % 2) return /^".+"$/s.test(part) ? part.slice(1, -1).replaceAll('""', '"') : part
      if (/[{}]/.test(part))
        throw badOption(name, "a template with braces only around columns, as in 'product:{id}'", value)
      return part
    })
}
