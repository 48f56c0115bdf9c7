import java.math.BigDecimal;
import java.sql.Connection;
import java.sql.DatabaseMetaData;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Types;
import java.time.OffsetDateTime;
import java.time.format.DateTimeFormatter;
import java.util.StringJoiner;

/** Reads a mount as Metabase and DBeaver do, and prints the report that `tests/e2e/clients.rs` describes. */
final class Jdbc {
    private static final String[] KINDS = {"TABLE", "PARTITIONED TABLE", "FOREIGN TABLE", "VIEW", "MATERIALIZED VIEW"};

    public static void main(String[] arguments) throws SQLException {
        String url = "jdbc:postgresql://%s:%s/%s?prepareThreshold=%s".formatted(
                System.getenv("PGHOST"), System.getenv("PGPORT"), System.getenv("PGDATABASE"),
                System.getenv("ROUTE").equals("pooled") ? "0" : "5");
        try (Connection connection = DriverManager.getConnection(url, System.getenv("PGUSER"), "")) {
            try (PreparedStatement wait = connection.prepareStatement("CALL nuthatch.wait(?, timeout => '60 s')")) {
                wait.setString(1, "n");
                wait.execute();
            }
            // The tools browse in read-only transactions, and fetch rows through a portal.
            connection.setAutoCommit(false);
            connection.setReadOnly(true);
            list(connection.getMetaData());
            read(connection);
            bind(connection);
            connection.commit();
        }
    }

    private static void list(DatabaseMetaData metadata) throws SQLException {
        try (ResultSet tables = metadata.getTables(null, "n", "%", KINDS)) {
            while (tables.next()) {
                System.out.println(tables.getString("TABLE_NAME"));
            }
        }
        try (ResultSet columns = metadata.getColumns(null, "n", "c\\_\\_all", "%")) {
            while (columns.next()) {
                System.out.println(columns.getString("COLUMN_NAME") + "|" + columns.getString("TYPE_NAME"));
            }
        }
    }

    private static void read(Connection connection) throws SQLException {
        try (PreparedStatement query = connection.prepareStatement("SELECT * FROM n.c__all ORDER BY _seq")) {
            query.setFetchSize(5);
            // From the fifth execution on, numbers and times arrive in binary.
            for (int execution = 1; execution < 7; execution++) {
                query.executeQuery().close();
            }
            try (ResultSet rows = query.executeQuery()) {
                rows.next();
                StringJoiner row = new StringJoiner("|");
                for (int column = 1; column <= rows.getMetaData().getColumnCount(); column++) {
                    row.add(show(rows, column));
                }
                System.out.println(row);
            }
        }
    }

    private static String show(ResultSet rows, int column) throws SQLException {
        return switch (rows.getMetaData().getColumnType(column)) {
            case Types.NUMERIC -> rows.getBigDecimal(column).toPlainString();
            case Types.BIT -> rows.getBoolean(column) ? "t" : "f";
            case Types.TIMESTAMP -> rows.getObject(column, OffsetDateTime.class)
                    .format(DateTimeFormatter.ofPattern("yyyy-MM-dd HH:mm:ssx"));
            default -> rows.getObject(column).toString();
        };
    }

    private static void bind(Connection connection) throws SQLException {
        String sql = "SELECT count(*) FROM n.c__all WHERE who = ? AND high = ? AND block_number <= ?";
        try (PreparedStatement query = connection.prepareStatement(sql)) {
            for (int block = 1; block <= 12; block++) {
                query.setString(1, System.getenv("ADDRESS"));
                query.setBigDecimal(2, new BigDecimal(System.getenv("AMOUNT")));
                query.setInt(3, block);
                try (ResultSet rows = query.executeQuery()) {
                    rows.next();
                    System.out.println(rows.getLong(1));
                }
            }
        }
    }
}
