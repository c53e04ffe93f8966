_target_: torchnerv.data.ForecastDataModule
path: null # a CSV table
horizon: 24 # the rows to forecast
lookback: null # the rows to look back on; null follows from the season, horizon and length
season: null # the rows in a season; null follows from the step
split: null # [TRAIN,VAL,TEST] in rows or shares; null holds out 15% twice, up to 50,000 rows
time: null # its column, or [DATE,CLOCK]; [] numbers the rows
columns: null # the inputs; null is every column of numbers
targets: null # null is every input
encoding: utf-8
decimal: null # point or comma, if the file does not show it
date_order: null # dmy, mdy or ymd, if the file does not show it
missing: null # what else stands for no value, such as [-999,offline]
batch_size: null # null follows from the number of columns
