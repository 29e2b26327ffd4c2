_target_: meddling.Meddler
habit: none
